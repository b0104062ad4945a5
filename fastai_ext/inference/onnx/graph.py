"""The whole graph, from stored pixels to labels, around a traced network."""

import json

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import from_torch_dtype
from onnxscript import GraphBuilder

from fastai_ext import __version__
from fastai_ext.imaging.card import ModelCard
from fastai_ext.imaging.preprocessing import Preprocessing
from fastai_ext.inference.decision import label_dtype, object_class
from fastai_ext.inference.header import METADATA_KEY, Header, encode_header
from fastai_ext.inference.onnx.file import PRODUCER, white_of
from fastai_ext.inference.onnx.resampling import Op, blended, resized, scaled, shape_of
from fastai_ext.inference.onnx.tracing import OPSET

__all__ = ["encode_onnx"]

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
    if steps.size is not None:
        x = scaled(op, x, steps.size)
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
        graph.register_initializer(copy.initializers.pop(name))
    copy.remove(nodes)
    graph.extend(nodes)
    return logits


def _labels(op: Op, probabilities: Value, card: ModelCard) -> Value:
    """Do the work of `RowScores.labels`, for `(B,H,W,C)` probabilities."""
    threshold, found = card.decision.threshold, object_class(card.classes)
    if threshold is None or found is None:
        return op.ArgMax(probabilities, axis=3, keepdims=0)
    is_object = op.GreaterOrEqual(op.Gather(probabilities, found, axis=3), threshold)
    return op.Where(is_object, found, 1 - found)


def _number_values(graph: ir.Graph) -> None:
    """A loop's body may not reuse any name from outside, and the builder counts each by itself."""
    values = (value for node in graph.all_nodes() for value in node.outputs)
    for number, value in enumerate(values):
        if value.name and value not in graph.outputs:
            value.name = f"value_{number}"


def encode_onnx(network: ir.Graph, header: Header, pixel_type: str) -> bytes:
    """Return the contents of an ONNX file that predicts with the graph from `trace`."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="predictor")
    builder, card, steps = GraphBuilder(graph), header.card, header.card.preprocessing
    op, image_type = builder.op, DataType.from_numpy(np.dtype(pixel_type))
    image = builder.input("image", image_type, ["batch", "height", "width", steps.bands])

    def score(op: Op, x: Value) -> Value:
        return resized(op, _inlined(op, network, x), shape_of(op, x))

    x = _preprocessed(op, image, steps, pixel_type)
    logits = score(op, x) if steps.window is None else blended(op, x, steps.window, score)
    if steps.size is not None:
        logits = resized(op, logits, op.Shape(image, start=1, end=3))
    by_pixel = op.Softmax(op.Transpose(logits, perm=[0, 2, 3, 1]), axis=3)
    label_type = from_torch_dtype(label_dtype(card))
    labels = op.Cast(_labels(op, by_pixel, card), to=label_type)
    probabilities = op.Transpose(by_pixel, perm=[0, 3, 1, 2])
    labels.dtype, labels.shape = label_type, ir.Shape(["batch", "height", "width"])
    probabilities.dtype = DataType.FLOAT
    probabilities.shape = ir.Shape(["batch", len(card.classes), "height", "width"])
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
