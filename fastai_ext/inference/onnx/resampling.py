"""ONNX operators that resize and blend `(B,C,H,W)` floats as a `Predictor` does."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType, Value

from fastai_ext.inference.options import AS_TRAINED
from fastai_ext.inference.windows import window_stride

__all__ = ["Op", "blended", "resized", "scaled", "shape_of"]

Op = Any  # onnxscript's builder, whose attributes are the operators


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


def shape_of(op: Op, x: Value) -> Value:
    """Return the height and the width."""
    return op.Shape(x, start=2)


def resized(op: Op, x: Value, shape: Value) -> Value:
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


def scaled(op: Op, x: Value, size: float) -> Value:
    """Scale the shorter side to `size`, as `Preprocessing.resize` does before it rounds."""
    old = op.Cast(shape_of(op, x), to=DataType.DOUBLE)  # so that a half is rounded as in Python
    lengths = op.Round(op.Mul(old, op.Div(float(size), op.ReduceMin(old))))
    shape = op.Cast(lengths, to=DataType.INT64)
    height, width = op.Gather(shape, 0), op.Gather(shape, 1)

    def by_area(op: Op) -> Value:
        rows = _averaged_rows(op, op.Transpose(x, perm=[2, 0, 1, 3]), height)
        columns = _averaged_rows(op, op.Transpose(rows, perm=[3, 1, 2, 0]), width)
        return op.Transpose(columns, perm=[1, 2, 3, 0])

    return op.If(
        op.LessOrEqual(op.Mul(height, 2), _length(op, x, 2)),
        then_branch=_subgraph(op, by_area, [], DataType.FLOAT),
        else_branch=_subgraph(op, lambda op: resized(op, x, shape), [], DataType.FLOAT),
    )


def _blended_along(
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


def blended(op: Op, x: Value, window: int, score: Callable[[Op, Value], Value]) -> Value:
    """Slide a square window over `x`. `score(op, crop)` returns scores of the crop's size."""
    return _blended_along(
        op, x, 2, window, lambda op, band: _blended_along(op, band, 3, window, score)
    )
