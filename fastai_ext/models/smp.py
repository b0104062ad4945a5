"""The architectures of segmentation_models_pytorch, on our backbones and for any image size."""

from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fastai_ext.base.ops import round2nearest_multiple
from fastai_ext.errors import InputError
from fastai_ext.models.backbone import STRIDES, find_multiple, for_any_size, freeze_stages
from fastai_ext.models.catalogue import Entry, Kind, forget_sources, look_up, normalisation_of
from fastai_ext.models.defaults import carried_defaults
from fastai_ext.models.extras import import_extra
from fastai_ext.models.layers import leaves
from fastai_ext.models.network import PaddedNetwork
from fastai_ext.models.spec import ModelSpec
from fastai_ext.models.transformer import STEM_CHANNELS, TransformerBackbone

__all__ = ["NAMES", "SmpNetwork"]

NAMES = """Unet UnetPlusPlus MAnet Linknet FPN PSPNet DeepLabV3 DeepLabV3Plus PAN UPerNet Segformer
    DPT""".split()  # noqa: SIM905

_OUR_ENCODER = "fastai_ext"
_SMALLEST_SIDE_OF_PAN = 128  # it halves the last map three times more


class _AnyBatchNorm(nn.BatchNorm2d):
    """Also trains on one value for each channel, as pooling leaves of a batch of one."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.numel() > self.num_features:
            return super().forward(input)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


class _TransformerEncoder(TransformerBackbone):
    """Our pyramid, with the members that smp asks of an encoder."""

    def __init__(self, *args: Any, depth: int, output_stride: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self.depth, self.output_stride = depth, output_stride
        channels = [self.in_channels, STEM_CHANNELS[0], *self.channels]
        self.out_channels = channels[: depth + 1]

    def set_in_channels(self, in_channels: int, pretrained: bool) -> None:
        """Do nothing, as it is built for its bands."""

    def make_dilated(self, output_stride: int) -> None:
        """Do nothing, as it is built for its stride."""

    def forward(self, images: Tensor) -> list[Tensor]:
        return [images, *self.pyramid(images, self.output_stride)[: self.depth]]


class _Stages(NamedTuple):
    """smp's own encoder, with the members of our backbones."""

    encoder: nn.Module
    body: nn.Module
    probe_shape: tuple[int, int, int]

    def layers_by_depth(self) -> list[list[nn.Module]]:
        return [leaves(self.body)]

    def freeze_stages(self, n: int) -> None:
        freeze_stages(self.encoder, n, self.probe_shape, first=2)


class _Dpt(nn.Module):
    """smp's DPT decoder on four strides. Its own resampling fails for patches of 14, say."""

    def __init__(self, channels: list[int]) -> None:
        from segmentation_models_pytorch.decoders.dpt.decoder import DPTDecoder

        super().__init__()
        self.fusion = DPTDecoder(channels[-4:], STRIDES, False, "ignore")

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.fusion(maps[-4:], [None] * 4)


def _create(name: str, n_classes: int, **encoder: Any) -> Any:
    import segmentation_models_pytorch as smp
    from segmentation_models_pytorch.decoders.dpt.decoder import DPTSegmentationHead

    network = smp.create_model("FPN" if name == "DPT" else name, classes=n_classes, **encoder)
    if name == "DPT":
        network.decoder = _Dpt(network.encoder.out_channels)
        network.segmentation_head = DPTSegmentationHead(256, n_classes, upsampling=2)
    return network


def _on_transformer(name: str, n_classes: int, entry: Entry, pretrained: bool, bands: int) -> Any:
    from segmentation_models_pytorch.encoders import encoders

    build = partial(_TransformerEncoder, entry, pretrained=pretrained, in_channels=bands)
    encoders[_OUR_ENCODER] = {"encoder": build, "params": {}}
    try:
        return _create(name, n_classes, encoder_name=_OUR_ENCODER, encoder_weights=None)
    finally:
        del encoders[_OUR_ENCODER]


def _on_stages(name: str, n_classes: int, entry: Entry, pretrained: bool, bands: int) -> Any:
    encoder = {
        "encoder_name": f"tu-{entry.name if pretrained else entry.timm_name}",
        "encoder_weights": pretrained or None,
        "in_channels": bands,
    }
    try:
        return for_any_size(partial(_create, name, n_classes, **encoder, **entry.options))
    except Exception as error:  # the hub's client raises many kinds
        if not pretrained:
            raise InputError(
                f"smp:{name} can't be built on {entry.name!r}: {error} Choose another backbone, "
                "such as resnet18."
            ) from error
        _on_stages(name, n_classes, entry, False, bands)  # a bad backbone, or a failed download?
        raise entry.failed_download(error) from error


class SmpNetwork(PaddedNetwork):
    """smp's network `name`, with smp's own widths and state-dict keys."""

    def __init__(
        self,
        n_classes: int,
        backbone: str = "resnet18",
        *,
        name: str,
        pretrained: bool = False,
        backbone_options: dict[str, Any] | None = None,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        import_extra("segmentation_models_pytorch", "smp", f"The architecture smp:{name}")
        entry = look_up(backbone, backbone_options)
        self.is_plain = entry.kind is Kind.PLAIN_TRANSFORMER
        build = _on_transformer if self.is_plain else _on_stages
        network = forget_sources(build(name, n_classes, entry, pretrained, in_channels))
        self.encoder, self.decoder = network.encoder, network.decoder
        self.segmentation_head = network.segmentation_head
        for layer in self.decoder.modules():
            if type(layer) is nn.BatchNorm2d:
                layer.__class__ = _AnyBatchNorm
        self.spec = ModelSpec(f"smp:{name}", n_classes, entry.arguments(), in_channels)
        self.training_defaults = carried_defaults(entry.kind, pretrained)
        if name == "PAN":
            self.smallest = _SMALLEST_SIDE_OF_PAN
        needed = 1 if self.is_plain else find_multiple(self.encoder, in_channels, backbone)
        self.multiple = max(needed, STRIDES[-1])
        self.preprocessing = normalisation_of(self.backbone.body, in_channels)
        if self.is_plain:
            self._freeze_unused()  # DeepLab skips levels of the pyramid

    @property
    def backbone(self) -> Any:
        if self.is_plain:
            return self.encoder
        side = round2nearest_multiple(self.smallest, self.multiple)
        return _Stages(self.encoder, self.encoder.model, (self.spec.in_channels, side, side))

    def _logits(self, images: Tensor) -> Tensor:
        return self.segmentation_head(self.decoder(self.encoder(images)))
