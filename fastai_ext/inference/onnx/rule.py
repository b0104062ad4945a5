"""Add a verdict rule to a finished ONNX file, so that it can be chosen on that file's scores."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastai_ext.imaging.card import VerdictRule
from fastai_ext.inference.decision import background_class
from fastai_ext.inference.header import METADATA_KEY, decode_header, encode_header

__all__ = ["with_reject"]


def with_reject(content: bytes, rule: VerdictRule) -> bytes:
    """Return a file that has no rule yet with the output `reject`, which `FaultScores` mirrors."""
    import onnx
    from onnx import helper, numpy_helper

    model = onnx.load_from_string(content)
    [entry] = (entry for entry in model.metadata_props if entry.key == METADATA_KEY)
    header = decode_header(entry.value, "The graph")
    card = replace(header.card, verdict=rule)
    entry.value = encode_header(replace(header, card=card))

    def apply(operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [
            it if isinstance(it, str) else apply("Constant", value=numpy_helper.from_array(it))
            for it in inputs
        ]
        output = "reject" if operator == "Not" else f"verdict_{len(model.graph.node)}"
        model.graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    faulty, axes = "probabilities", np.array([1, 2, 3], np.int64)
    if (background := background_class(card)) is not None:
        sound = apply("Gather", faulty, np.array([background], np.int64), axis=1)
        faulty = apply("Sub", np.array(1, np.float32), sound)
    score = apply("ReduceMax", faulty, axes, keepdims=0)
    reject = apply("Not", apply("Less", score, np.array(rule.threshold, np.float32)))
    output = helper.make_tensor_value_info(reject, onnx.TensorProto.BOOL, ["batch"])
    model.graph.output.append(output)
    return model.SerializeToString()
