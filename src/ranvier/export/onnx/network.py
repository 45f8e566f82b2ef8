"""Translates a prediction plan, operation by operation."""

from dataclasses import dataclass
from typing import assert_never

import numpy as np

from ranvier.backends.engine import transform_weights
from ranvier.backends.executor import Tensors
from ranvier.data.preprocessor import Classes, Columns, Standardized
from ranvier.export.onnx.columns import features_of, name_unit
from ranvier.export.onnx.graph import Graph, integers, no_form
from ranvier.export.subject import Trained
from ranvier.plan import operations as ops
from ranvier.plan.operands import Features, Parameter, Value
from ranvier.preprocessing.decisions import Decider, make_decider
from ranvier.recipe import (
    BinaryCrossEntropy,
    DenseInput,
    SoftmaxCrossEntropy,
    SparseInput,
    TableInput,
    WinDrawLoss,
)
from ranvier.recipe.lowering import lower


@dataclass(frozen=True)
class _Entries:
    """Sparse rows, padded to one length with values of zero."""

    indices: str
    values: str


def graph_of(model: Trained) -> Graph:
    recipe, table = model.recipe, model.fitted.inputs
    if not isinstance(recipe.network_input, DenseInput | SparseInput):
        tag = recipe.input.__struct_config__.tag
        raise no_form(f"the input {tag}", "the format supports only dense inputs, sparse inputs and tables")
    if isinstance(recipe.loss, WinDrawLoss):
        raise no_form("the loss win-draw-loss", "train with softmax-cross-entropy on the results")
    plan = lower(recipe, training=False)
    graph = Graph([column.name for column in table.columns] if isinstance(table, Columns) else [])
    inputs: str | _Entries
    if isinstance(table, Columns):
        assert isinstance(recipe.input, TableInput)
        inputs = features_of(graph, table, recipe.input)
    elif isinstance(plan.inputs, Value):
        inputs = graph.input("inputs", np.float32, plan.inputs.width)
        if scaling := model.fitted.input_scaling:
            inputs = graph.add("Sub", inputs, np.array(scaling.mean, np.float32))
            inputs = graph.add("Div", inputs, np.array(scaling.deviation, np.float32))
    else:
        inputs = _Entries(
            graph.input("indices", np.int64, "entries"), graph.input("values", np.float32, "entries")
        )
    generator = _NodeGenerator(graph, transform_weights(plan, model.weights), inputs)
    for operation in plan.operations:
        generator.add(operation)
    _add_outputs(graph, model, generator.values[plan.outputs], plan.outputs.width)
    return graph


class _NodeGenerator:
    def __init__(self, graph: Graph, weights: Tensors, inputs: str | _Entries) -> None:
        self._graph, self._weights, self._inputs = graph, weights, inputs
        self._first_input = inputs if isinstance(inputs, str) else inputs.indices
        self.values: dict[Value | Features, str] = {}

    def add(self, op: ops.Operation) -> None:
        graph, values = self._graph, self.values
        assert not isinstance(op, ops.TrainingOnly), "the plan is a prediction's"
        match op:
            case ops.LoadDense() | ops.LoadFeatures():
                if isinstance(self._inputs, str):
                    scale = op.scale if isinstance(op, ops.LoadDense) else 1
                    values[op.out] = graph.map(lambda x: x if scale == 1 else x * scale, self._inputs)
            case ops.Matmul() | ops.SparseMatmul():
                values[op.out] = self._matmul(op)
            case ops.Map():
                arguments = (values[value] for value in op.inputs)
                values[op.out] = graph.map(lambda *each: op.rule.function(*each)[0], *arguments)
            case ops.Concat():
                values[op.out] = graph.add("Concat", *map(self._piece, op.pieces), axis=1)
            case ops.Transpose():
                matrices = graph.add("Reshape", values[op.inputs], integers(0, -1, op.columns))
                values[op.out] = graph.add("Flatten", graph.add("Transpose", matrices, perm=[0, 2, 1]))
            case ops.Reduce():
                values[op.out] = graph.add("ReduceSum", values[op.inputs], integers(1))
            case ops.Broadcast():
                source = values[op.source] if isinstance(op.source, Value) else self._constant(op.source)
                rows = graph.add("Shape", self._first_input, end=1)
                values[op.out] = graph.add(
                    "Expand", source, graph.add("Concat", rows, integers(op.out.width), axis=0)
                )
            case ops.HostStage():
                raise no_form(f"{op.name}, which is Python code,", "build it from the built-in layers")
            case ops.LoadIndex() | ops.Gather() | ops.Sample() | ops.RowDots():
                raise no_form(
                    "an index field", "the format supports only dense inputs, sparse inputs and tables"
                )
            case _:
                assert_never(op)

    def _matmul(self, op: ops.Matmul | ops.SparseMatmul) -> str:
        graph = self._graph
        weights, *bias = (self._constant(each) for each in (op.weights, op.bias) if each)
        if isinstance(op, ops.Matmul) or isinstance(self._inputs, str):
            return graph.add("Gemm", self.values[op.inputs], weights, *bias)
        rows = graph.add("Gather", weights, self._inputs.indices)
        terms = graph.add("Mul", rows, graph.add("Unsqueeze", self._inputs.values, integers(2)))
        sums = graph.add("ReduceSum", terms, integers(1), keepdims=0)
        return graph.add("Add", sums, *bias) if bias else sums

    def _constant(self, parameter: Parameter) -> str:
        return self._graph.constant(self._weights[parameter.name], parameter.name)

    def _piece(self, piece: ops.Piece) -> str:
        assert piece.source, "only gradients are filled with zeros"
        bounds = integers(piece.start), integers(piece.start + piece.width), integers(1)
        whole = self.values[piece.source]
        return whole if piece.width == piece.source.width else self._graph.add("Slice", whole, *bounds)


def _add_outputs(graph: Graph, model: Trained, outputs: str, width: int) -> None:
    """What `predict` gives, and for the cross-entropies what `predict_proba` gives."""
    loss, target, outputs_width = model.recipe.loss, model.fitted.target, width
    is_softmax = isinstance(loss, SoftmaxCrossEntropy)
    values = graph.add("Softmax", outputs, axis=1) if is_softmax else graph.map(loss.predictions, outputs)
    if isinstance(target, Classes) and width < len(target.labels):
        values = graph.add("Concat", graph.map(lambda z: loss.predictions(-z), outputs), values, axis=1)
        width = 2
    decider = make_decider(model.recipe, outputs_width, model.fitted)
    graph.describe(_list_facts(model, decider))
    if decider.threshold and not decider.has_one_class:
        chosen = graph.add("GreaterOrEqual", values, np.array(decider.threshold, np.float32))
        graph.output("prediction", chosen, np.bool_, width, doc="Whether the row has each label.")
    elif is_softmax or isinstance(target, Classes) or decider.threshold:
        labels = np.array(decider.labels)
        stored = labels.astype(object) if labels.dtype.kind == "U" else labels
        best = graph.add("Gather", stored, _choose_classes(graph, decider, values, width))
        graph.output("prediction", best, labels.dtype, doc="One of the metadata's classes.")
    else:
        numbers, dtype = values, np.dtype("float64" if isinstance(target, Standardized) else "float32")
        if isinstance(target, Standardized):
            scaled = graph.add("Mul", graph.cast(values, dtype), np.array(target.deviation, dtype))
            numbers = graph.add("Add", scaled, np.array(target.mean, dtype))
        doc = "In the units that the target had in training."
        if width == 1:
            graph.output("prediction", graph.add("Squeeze", numbers, integers(1)), dtype, doc=doc)
        else:
            graph.output("prediction", numbers, dtype, width, doc=doc)
    if isinstance(loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
        graph.output("probabilities", values, np.float32, width, doc="A column for each class or label.")


def _choose_classes(graph: Graph, decider: Decider, probabilities: str, width: int) -> str:
    """As `Decider` does. The positive class counts as 2 if it reaches the threshold, or else as -1."""
    if width == 1:
        probabilities = graph.add("Concat", graph.map(lambda p: 1 - p, probabilities), probabilities, axis=1)
    if threshold := decider.threshold:
        is_positive = np.arange(len(decider.labels)) == decider.positive
        decided = graph.map(lambda p: np.where(p >= threshold, 2, -1), probabilities)
        probabilities = graph.add("Where", is_positive, decided, probabilities)
    return graph.add("ArgMax", probabilities, axis=1, keepdims=0)


def _list_facts(model: Trained, decider: Decider) -> dict[str, object]:
    recipe, columns = model.recipe, model.fitted.inputs
    facts: dict[str, object] = {"loss": recipe.loss.__struct_config__.tag}
    if isinstance(recipe.loss, SoftmaxCrossEntropy | BinaryCrossEntropy):
        facts["classes"] = list(decider.labels)
    if decider.positive is not None:
        facts["positive"] = decider.labels[decider.positive]
    if decider.threshold:
        facts["threshold"] = decider.threshold
    if isinstance(recipe.input, TableInput) and isinstance(columns, Columns):
        facts["targets"] = recipe.input.targets
        facts["units"] = {column.name: unit for column in columns.columns if (unit := name_unit(column))}
    return facts
