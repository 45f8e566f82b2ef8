"""Builds an ONNX graph. A tensor is known by its name, and an array stands for a constant."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from ranvier.errors import InputError
from ranvier.plan.rules import Number, Rule

Tensor = str | np.ndarray

_OPSET = 20  # the first with RegexFullMatch
# Protocol Buffers end at 2 GiB. The rest is left for the nodes.
MOST_BYTES = 2**31 - 2**26

OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "floor": "Floor",
    "minimum": "Min",
    "maximum": "Max",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "where": "Where",
}


def no_form(step: str, advice: str) -> InputError:
    return InputError(f"cannot export: {step} has no ONNX equivalent; {advice}")


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Graph:
    """`reserved` are names that only inputs may take."""

    def __init__(self, reserved: Sequence[str] = ()) -> None:
        opsets = [helper.make_opsetid("", _OPSET)]
        self._model = onnx.ModelProto(
            ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets, producer_name="ranvier"
        )
        self._graph = self._model.graph
        self._graph.name = "model"
        self._names, self._bytes = set(reserved), 0

    def input(self, name: str, dtype: DTypeLike, *shape: int | str, doc: str = "") -> str:
        self._names.add(name)
        self._graph.input.append(_describe_tensor(name, dtype, shape, doc))
        return name

    def output(self, name: str, tensor: str, dtype: DTypeLike, *shape: int | str, doc: str = "") -> None:
        name = self._unique(name)
        self._graph.node.append(helper.make_node("Identity", [tensor], [name]))
        self._graph.output.append(_describe_tensor(name, dtype, shape, doc))

    def describe(self, facts: Mapping[str, object]) -> None:
        """Store the facts as the model's metadata, with each value in JSON."""
        helper.set_model_props(self._model, {key: json.dumps(value) for key, value in facts.items()})

    def constant(self, values: np.ndarray, name: str | None = None) -> str:
        self._bytes += values.nbytes
        if self._bytes > MOST_BYTES:
            raise InputError("cannot export: the weights exceed the 2 GB that one ONNX file can hold")
        name = self._unique(name or f"constant{len(self._names)}")
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def add(self, operator: str, *inputs: Tensor, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        out = self._unique(f"{operator.lower()}{len(self._names)}")
        self._graph.node.append(helper.make_node(operator, names, [out], **attributes))
        return out

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.add("Cast", tensor, to=_element_type(dtype))

    def map(self, function: Callable[..., Number], *inputs: Tensor, dtype: DTypeLike = np.float32) -> str:
        """Trace an element-wise function, as the compilers do. Its constants get the type `dtype`."""
        # A function may pass its result through `asarray`, which wraps an expression.
        trace = Rule(lambda *arguments: (np.asarray(function(*arguments)).item(),), len(inputs)).trace
        lines: list[Tensor] = []
        for step in trace.steps:
            operands = [lines[position] for position in step.operands]
            if step.kind == "array":
                lines.append(inputs[int(step.leaf)])
            elif step.kind == "constant":
                lines.append(np.array(step.leaf, dtype))
            elif step.kind == "log1p":
                lines.append(self.add("Log", self.add("Add", *operands, np.array(1, dtype))))
            else:
                lines.append(self.add(OPERATORS[step.kind], *operands))
        result = lines[trace.results[0]]
        return result if isinstance(result, str) else self.constant(result)

    def serialize(self) -> bytes:
        return bytes(self._model.SerializeToString())

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _element_type(dtype: DTypeLike) -> int:
    is_text = np.dtype(dtype).kind in "UO"
    return int(onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _describe_tensor(
    name: str, dtype: DTypeLike, shape: Sequence[int | str], doc: str
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), ["samples", *shape], doc)
