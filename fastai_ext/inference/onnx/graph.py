"""The whole graph, from stored pixels to labels, around a traced network."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import from_torch_dtype
from onnxscript import GraphBuilder

from fastai_ext import __version__
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.decision import label_dtype, layer_thresholds, object_of
from fastai_ext.inference.header import METADATA_KEY, Header, encode_header
from fastai_ext.inference.onnx.file import PRODUCER, white_of
from fastai_ext.inference.onnx.tracing import OPSET
from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.scorer import window_stride

__all__ = ["encode_onnx"]

Op = Any  # onnxscript's builder, whose attributes are the operators
_IR_VERSION = 8  # the oldest for the opset, so that older runtimes open the file


def _per_band(op: Op, values: object) -> Value:
    return op.Constant(value=ir.tensor(np.array(values, np.float32).reshape(-1, 1, 1)))


def _clipped(op: Op, x: Value, low: object, high: object) -> Value:
    return op.Min(op.Max(x, _per_band(op, low)), _per_band(op, high))


def _preprocessed(op: Op, image: Value, steps: Preprocessing, pixel_type: str) -> Value:
    """Do the work of `Preprocessing.resize` and `normalize`."""
    x = op.Transpose(op.Cast(image, to=DataType.FLOAT), perm=[0, 3, 1, 2])
    white = white_of(pixel_type)
    low, high = np.array(steps.levels or [(0, 1)]).T * white
    if pixel_type == "float32":
        x = op.Where(op.IsNaN(x), _per_band(op, low), x)
        if steps.levels is None:
            x = op.Where(op.IsInf(x), _clipped(op, x, low, high), x)
    if steps.levels is not None and pixel_type != "uint8":  # resampling would spread hot pixels
        x = _clipped(op, x, low, high)
    if steps.resizes:
        x = _scaled(op, x, steps)
        if pixel_type == "uint8":
            x = op.Floor(op.Add(x, 0.5))
    if steps.levels is not None:
        x = op.Sub(_clipped(op, x, low, high), _per_band(op, low))
    x = op.Mul(x, _per_band(op, steps.gain / (high - low)))
    if steps.bgr:
        x = op.Gather(x, list(reversed(range(steps.bands))), axis=1)
    return op.Div(op.Sub(x, _per_band(op, steps.mean)), _per_band(op, steps.std))


def _inlined(op: Op, network: ir.Graph, x: Value) -> Value:
    """Apply a copy of `network`. Its weights stay beside it, where a runtime can fuse them."""
    copy, graph = network.clone(), op.builder.graph
    logits, nodes = copy.outputs.pop(), list(copy)
    copy.inputs[0].replace_all_uses_with(x)
    for name in list(copy.initializers):
        weight = copy.initializers.pop(name)
        while weight.name in graph.initializers:  # another network's
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)
    copy.remove(nodes)
    graph.extend(nodes)
    return logits


def _labels(op: Op, probabilities: Value, card: ModelCard) -> Value:
    """Do the work of `RowScores.labels`."""
    if card.overlapping:
        return op.GreaterOrEqual(probabilities, _per_band(op, layer_thresholds(card)))
    threshold, found = card.decision.threshold, object_of(card)
    if threshold is None or found is None:
        return op.ArgMax(probabilities, axis=1, keepdims=0)
    is_object = op.GreaterOrEqual(op.Gather(probabilities, found, axis=1), threshold)
    return op.Where(is_object, found, 1 - found)


def _number_values(graph: ir.Graph) -> None:
    """A loop's body may not reuse any name from outside, and the builder counts each by itself."""
    values = (value for node in graph.all_nodes() for value in node.outputs)
    for number, value in enumerate(values):
        if value.name and value not in graph.outputs:
            value.name = f"value_{number}"


def _probabilities(
    op: Op, image: Value, network: ir.Graph, card: ModelCard, pixel_type: str
) -> Value:
    """Return one network's `(B,C,H,W)` probabilities."""

    def score(op: Op, x: Value) -> Value:
        return _resized(op, _inlined(op, network, x), op.Shape(x, start=2))

    x = _preprocessed(op, image, steps := card.preprocessing, pixel_type)
    if (window := steps.window) is None:
        logits = score(op, x)
    else:
        logits = _blended(op, x, 2, window, lambda op, strip: _blended(op, strip, 3, window, score))
    if steps.resizes:
        logits = _resized(op, logits, op.Shape(image, start=1, end=3))
    # onnxruntime's own Sigmoid is coarse near 0, and its Softmax takes three times as long.
    if card.overlapping:
        return op.Reciprocal(op.Add(op.Exp(op.Neg(logits)), 1.0))
    powers = op.Exp(op.Sub(logits, op.ReduceMax(logits, [1])))
    return op.Div(powers, op.ReduceSum(powers, [1]))


def encode_onnx(
    networks: Sequence[tuple[ir.Graph, ModelCard]], header: Header, pixel_type: str
) -> bytes:
    """Return an ONNX file that averages graphs from `trace`, each with its own card."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="predictor")
    builder, card, steps = GraphBuilder(graph), header.card, header.card.preprocessing
    op, image_type = builder.op, DataType.from_numpy(np.dtype(pixel_type))
    image = builder.input("image", image_type, ["batch", "height", "width", steps.bands])

    each = [_probabilities(op, image, *network, pixel_type) for network in networks]
    probabilities = each[0] if len(each) == 1 else op.Div(op.Sum(*each), float(len(each)))
    label_type = from_torch_dtype(label_dtype(card))
    labels = op.Cast(_labels(op, probabilities, card), to=label_type)
    layers = ir.Shape(["batch", len(card.classes), "height", "width"])
    probabilities.dtype, probabilities.shape = DataType.FLOAT, layers
    labels.dtype = label_type
    labels.shape = layers if card.overlapping else ir.Shape(["batch", "height", "width"])
    builder.add_output(labels, "labels")
    builder.add_output(probabilities, "probabilities")

    for_others = {"classes": json.dumps(card.classes), "palette": json.dumps(card.palette)}
    model = ir.Model(
        graph,
        ir_version=_IR_VERSION,
        producer_name=PRODUCER,
        producer_version=__version__,
        metadata_props=for_others | {METADATA_KEY: encode_header(header)},
    )
    RemoveUnusedNodesPass()(model)
    _number_values(graph)
    NameFixPass()(model)
    return ir.to_proto(model).SerializeToString()


def _subgraph(op: Op, build: Callable[..., Any], inputs: list[Value], *types: DataType) -> ir.Graph:
    outputs = [Value(type=ir.TensorType(dtype)) for dtype in types]
    return op.builder.subgraph(build, inputs, outputs)


def _length(op: Op, x: Value, axis: int) -> Value:
    return op.Gather(op.Shape(x), axis)


def _float(op: Op, x: Value) -> Value:
    return op.Cast(x, to=DataType.FLOAT)


def _weighted_rows(op: Op, x: Value, indices: Value, weights: Value) -> Value:
    """Pick along the first of four axes, where a runtime copies whole blocks."""
    return op.Mul(op.Gather(x, indices), op.Unsqueeze(weights, [-3, -2, -1]))


def _resized(op: Op, x: Value, shape: Value) -> Value:
    """Resize bilinearly."""
    sizes = op.Concat(op.Shape(x, end=2), shape, axis=0)
    return op.Resize(x, None, None, sizes, mode="linear")


def _averaged_rows(op: Op, x: Value, new: Value) -> Value:
    """Shrink the first axis to `new` cells, each the mean over its exact span."""
    old = _length(op, x, 0)
    # Counted in units of 1 / new pixels, every border is an integer.
    starts = op.Mul(op.Range(0, new, 1), old)
    taps = op.Range(0, op.Add(op.Div(old, new), 2), 1)
    pixels = op.Add(op.Div(starts, new), op.Unsqueeze(taps, [1]))
    lefts = op.Mul(pixels, new)
    covered = op.Sub(op.Min(op.Add(lefts, new), op.Add(starts, old)), op.Max(lefts, starts))
    weights = op.Div(op.Relu(_float(op, covered)), _float(op, old))
    terms = _weighted_rows(op, x, op.Min(pixels, op.Sub(old, 1)), weights)
    return op.ReduceSum(terms, [0], keepdims=0)


def _scaled_shape(op: Op, x: Value, steps: Preprocessing) -> Value:
    """Do the work of `Preprocessing.shape_for`, in doubles so that it rounds as Python does."""
    sides = op.Cast(list(steps.shape) if steps.shape else op.Shape(x, start=2), to=DataType.DOUBLE)
    if steps.size is not None and not steps.shape:
        scale = op.Div(float(steps.size), op.ReduceMin(sides))
        if steps.longest is not None:
            scale = op.Min(scale, op.Div(float(steps.longest), op.ReduceMax(sides)))
        sides = op.Mul(sides, scale)
    if (step := float(steps.multiple)) > 1:
        sides = op.Mul(op.Ceil(op.Div(op.Floor(sides), step)), step)
    return op.Cast(op.Max(op.Round(sides), step), to=DataType.INT64)


def _scaled(op: Op, x: Value, steps: Preprocessing) -> Value:
    """Resize as `Preprocessing.resize` does before it rounds."""
    shape = _scaled_shape(op, x, steps)
    height, width = op.Gather(shape, 0), op.Gather(shape, 1)

    def by_area(op: Op) -> Value:
        rows = _averaged_rows(op, op.Transpose(x, perm=[2, 0, 1, 3]), height)
        columns = _averaged_rows(op, op.Transpose(rows, perm=[3, 1, 2, 0]), width)
        return op.Transpose(columns, perm=[1, 2, 3, 0])

    return op.If(
        op.And(
            op.LessOrEqual(op.Mul(height, 2), _length(op, x, 2)),
            op.LessOrEqual(width, _length(op, x, 3)),
        ),
        then_branch=_subgraph(op, by_area, [], DataType.FLOAT),
        else_branch=_subgraph(op, lambda op: _resized(op, x, shape), [], DataType.FLOAT),
    )


def _blended(
    op: Op, x: Value, axis: int, window: int, score: Callable[[Op, Value], Value]
) -> Value:
    """Score the windows along one axis in a loop, and blend them as `blended_strips` does."""
    length, stride = _length(op, x, axis), window_stride(window, AS_TRAINED.overlap)
    side = op.Min(length, window)
    last_start = op.Sub(length, side)
    last = op.Div(op.Add(last_start, stride - 1), stride)
    others = [other for other in range(4) if other != axis]

    def start_of(op: Op, index: Value) -> Value:
        return op.Min(op.Mul(index, stride), last_start)

    def step(op: Op, index: Value, goes_on: Value) -> list[Value]:
        start = op.Unsqueeze(start_of(op, index), [0])
        scores = score(op, op.Slice(x, start, op.Add(start, side), [axis]))
        return [op.Identity(goes_on), op.Transpose(scores, perm=[axis, *others])]

    inputs = [ir.val("index", DataType.INT64, []), ir.val("goes_on", DataType.BOOL, [])]
    body = _subgraph(op, step, inputs, DataType.BOOL, DataType.FLOAT)
    stack = op.Loop(op.Add(last, 1), True, body=body)
    rows = op.Reshape(stack, op.Concat([-1], op.Shape(stack, start=2), axis=0))

    # A pixel lies in at most two evenly spaced windows, and in the last one.
    pixels = op.Range(0, length, 1)
    latest = op.Div(pixels, stride)
    places, tapers = [], []
    for index in (op.Sub(latest, 1), latest, last):
        offset = op.Sub(pixels, start_of(op, index))
        taper = op.Relu(_float(op, op.Min(op.Add(offset, 1), op.Sub(side, offset))))
        if index is not last:
            exists = op.And(op.GreaterOrEqual(index, 0), op.Less(index, last))
            taper = op.Where(exists, taper, 0.0)
        place = op.Add(op.Mul(index, side), offset)
        places.append(op.Clip(place, 0, op.Sub(_length(op, rows, 0), 1)))
        tapers.append(taper)
    total = op.Sum(*tapers)
    terms = (
        _weighted_rows(op, rows, place, op.Div(taper, total))
        for place, taper in zip(places, tapers, strict=True)
    )
    return op.Transpose(op.Sum(*terms), perm=[[axis, *others].index(own) for own in range(4)])
