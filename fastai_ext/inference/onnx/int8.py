"""Quantise one of our ONNX files to int8.

Convolutions get fixed ranges from sample images, in the QDQ form. A transformer's linear layers
find theirs for each image. onnxruntime's own tool doesn't reach into the loops over windows.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fastai_ext.errors import CheckpointError
from fastai_ext.models.extras import import_extra

__all__ = ["quantised"]

# Without VNNI, a CPU adds two products of a byte and a weight in 16 bits, which 127 would overflow.
_LARGEST_WEIGHT = 64
_REARRANGING = {"Split", "Slice", "Transpose", "Reshape"}


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield a graph and the bodies of its loops."""
    yield graph
    for node in graph.node:
        if node.op_type == "Loop":
            yield from _graphs(helper.get_node_attr_value(node, "body"))


def _replace(items: Any, new: Iterable[Any]) -> None:
    new = [*new]
    del items[:]
    items.extend(new)


def _fold_weights(graph: GraphProto, opset: int) -> None:
    """Store the weights that the graph only rearranges as the layers take them."""
    known, folded = {tensor.name: tensor for tensor in graph.initializer}, []
    for place, node in enumerate(graph.node):
        if node.op_type in _REARRANGING and known.keys() >= {*node.input}:
            inputs = {name: numpy_helper.to_array(known[name]) for name in node.input}
            results: Any = ReferenceEvaluator(node, opsets={"": opset}).run(None, inputs)
            for name, result in zip(node.output, results, strict=True):
                known[name] = numpy_helper.from_array(result, name)
                graph.initializer.append(known[name])
            folded.append(place)
    for place in reversed(folded):
        del graph.node[place]


@dataclass
class _Layers:
    """What is to be quantised in one graph.

    Attributes:
        nodes: The places of the nodes that take bytes and give bytes.
        ranges: For each value that becomes bytes, the value whose range it has.
        results: Those of them that such nodes give, which never exist as floats.
    """

    nodes: set[int] = field(default_factory=set)
    ranges: dict[str, str] = field(default_factory=dict)
    results: set[str] = field(default_factory=set)


def _choose(graph: GraphProto, n_classes: int, bands: int) -> _Layers:
    """Choose the convolutions, and the sums and poolings between them."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    uses = Counter(name for node in graph.node for name in node.input)
    relus = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "Relu"}
    layers = _Layers()
    for place, node in enumerate(graph.node):
        result = node.output[0]
        if uses[result] == 1:  # a range that begins at 0 does a ReLU's work
            result = relus.get(result, result)
        if node.op_type == "Conv" and shapes.keys() >= {*node.input[1:]} - {""}:
            outputs, inputs = shapes[node.input[1]][:2]
            # Classifiers, stems and depthwise layers have few weights, and the most to lose.
            if (outputs <= n_classes and result == node.output[0]) or inputs <= bands:
                continue
            layers.ranges.setdefault(node.input[0], node.input[0])
            layers.ranges[result] = result
        elif node.op_type == "Add" and layers.results >= {*node.input}:
            layers.ranges[result] = result
        elif node.op_type == "MaxPool" and node.input[0] in layers.results:
            layers.ranges[result := node.output[0]] = layers.ranges[node.input[0]]
        else:
            continue
        layers.nodes.add(place)
        layers.results.add(result)
    return layers


def _add_extremes(graph: GraphProto, names: set[str]) -> list[tuple[str, str]]:
    """Give a graph outputs for the "Min" and "Max" of these values, and say which is which."""
    found = []
    for node in [*graph.node]:
        sources = [(name, kind, name) for name in names & {*node.output} for kind in ("Min", "Max")]
        if node.op_type == "Loop":
            for name, kind in _add_extremes(helper.get_node_attr_value(node, "body"), names):
                node.output.append(f"{node.output[0]}/{len(node.output)}")
                sources.append((name, kind, node.output[-1]))
        for name, kind, source in sources:
            output = f"{source}/{kind}"
            graph.node.append(helper.make_node(f"Reduce{kind}", [source], [output], keepdims=0))
            graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, []))
            found.append((name, kind))
    return found


def _calibrate(
    model: onnx.ModelProto, names: set[str], batches: Iterable[np.ndarray]
) -> dict[str, tuple[float, float]]:
    """Return each value's whole range. Clipping it would blunt the rare things, such as defects."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    keys = _add_extremes(probe.graph, names)
    outputs = [output.name for output in probe.graph.output[len(model.graph.output) :]]
    runtime = import_extra("onnxruntime", "onnx", "Quantising")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    content = probe.SerializeToString()
    session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    seen = np.array([session.run(outputs, {"image": batch}) for batch in batches])
    if not np.isfinite(seen).all():
        raise CheckpointError("The model gives NaN or infinity, so it can't be quantised.")
    columns = dict(zip(keys, seen.T, strict=True))
    return {name: (columns[name, "Min"].min(), columns[name, "Max"].max()) for name in names}


class _Rewriter:
    """Writes a graph's nodes again, with the chosen ones in int8."""

    def __init__(self, graph: GraphProto) -> None:
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.graph, self.nodes, self.scales = graph, list[NodeProto](), dict[str, np.float32]()

    def constant(self, name: str, values: Any, dtype: type) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def round_trip(self, name: str, low: float, high: float) -> None:
        """Follow a value with NAME/8, which is the same in 256 steps."""
        low, high = min(low, 0), max(high, 0)
        scale = self.scales[name] = np.float32((high - low) / 255 or 1)
        steps = [
            self.constant(f"{name}/scale", scale, np.float32),
            self.constant(f"{name}/zero", round(-low / scale), np.uint8),
        ]
        rounded = self.add("QuantizeLinear", [name, *steps], f"{name}/bytes")
        self.add("DequantizeLinear", [rounded, *steps], f"{name}/8")

    def stored(self, name: str, values: np.ndarray, scales: np.ndarray, dtype: type) -> str:
        """Store a convolution's weight or bias as integers, with a scale for each channel."""
        inputs = [
            self.constant(f"{name}/integers", np.rint(values / scales), dtype),
            self.constant(f"{name}/scales", scales.ravel(), np.float32),
            self.constant(f"{name}/zeros", np.zeros(scales.size), dtype),
        ]
        return self.add("DequantizeLinear", inputs, name, axis=0)

    def convolution(self, node: NodeProto) -> None:
        name, scale = node.output[0], self.scales[node.input[0]]
        weight, *bias = (numpy_helper.to_array(self.weights[it]) for it in node.input[1:] if it)
        scales = _scales(weight.reshape(len(weight), -1).T)
        if bias:  # that of a dead channel must still fit 32 bits
            scales = np.maximum(scales, np.abs(bias[0]) / scale / 2**30)
            node.input[2] = self.stored(f"{name}/bias", bias[0], scales * scale, np.int32)
        by_channel = scales.reshape(-1, *[1] * (weight.ndim - 1))
        node.input[1] = self.stored(f"{name}/weight", weight, by_channel, np.int8)

    def linear(self, node: NodeProto) -> None:
        """Write the nodes that onnxruntime fuses into one dynamically quantised product."""
        name, weight = node.output[0], numpy_helper.to_array(self.weights[node.input[1]])
        scales = _scales(weight)
        rounded, scale, zero = found = [f"{name}/input {it}" for it in ("bytes", "scale", "zero")]
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", node.input[:1], found))
        integers = self.constant(f"{name}/integers", np.rint(weight / scales), np.int8)
        zeros = self.constant(f"{name}/zeros", np.zeros(len(scales)), np.int8)
        sums = self.add("MatMulInteger", [rounded, integers, zero, zeros], f"{name}/sums")
        units = [scale, self.constant(f"{name}/scales", scales, np.float32)]
        floats = self.add("Cast", [sums], f"{name}/floats", to=TensorProto.FLOAT)
        self.add("Mul", [floats, self.add("Mul", units, f"{name}/units")], name)

    def rewrite(self, layers: _Layers, ranges: dict[str, tuple[float, float]]) -> None:
        for place, node in enumerate(self.graph.node):
            if place in layers.nodes and node.op_type == "Conv":
                self.convolution(node)
            as_bytes = layers.ranges if place in layers.nodes else layers.results
            node.input[:] = [f"{name}/8" if name in as_bytes else name for name in node.input]
            weight = self.weights.get(node.input[1]) if node.op_type == "MatMul" else None
            if weight and len(weight.dims) == 2:
                self.linear(node)
            else:
                self.nodes.append(node)
            for name in node.output:
                if name in layers.ranges:
                    self.round_trip(name, *ranges[layers.ranges[name]])
        _replace(self.graph.node, self.nodes)


def _scales(weight: np.ndarray) -> np.ndarray:
    """Return the size of a step for each column."""
    return np.maximum(np.abs(weight).max(0), 1e-12) / np.float32(_LARGEST_WEIGHT)


def _used(graph: GraphProto) -> Iterator[str]:
    yield from (output.name for output in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _used(attribute.g)


def quantised(content: bytes, batches: Iterable[np.ndarray]) -> bytes:
    """Return an fp32 file in int8, with the same input, outputs and metadata.

    Args:
        content: What `checked_onnx` returned.
        batches: Typical images, as the file's input takes them.
    """
    model = onnx.load_from_string(content)
    bands = model.graph.input[0].type.tensor_type.shape.dim[3].dim_value
    n_classes = model.graph.output[1].type.tensor_type.shape.dim[1].dim_value
    graphs = [*_graphs(model.graph)]
    for graph in graphs:
        _fold_weights(graph, model.opset_import[0].version)
    chosen = [_choose(graph, n_classes, bands) for graph in graphs]
    names = {name for layers in chosen for name in layers.ranges.values()}
    ranges = _calibrate(model, names, batches) if names else {}
    # Rewriting a graph copies its loops, so their bodies go first.
    for graph, layers in reversed([*zip(graphs, chosen, strict=True)]):
        _Rewriter(graph).rewrite(layers, ranges)
        used = {*_used(graph)}
        _replace(graph.initializer, (it for it in graph.initializer if it.name in used))
    return model.SerializeToString()
