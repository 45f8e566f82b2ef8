"""Reorders a table's units so that zero activations fall in aligned groups of four, which engines skip."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ranvier.backends.executor import Tensors
from ranvier.chess.board import count_bits
from ranvier.data.permutation import derive_key, random_bits
from ranvier.errors import InputError, spell_option
from ranvier.export.activations import compute_activations, find_dense_inputs, sample_evenly
from ranvier.export.architecture import prediction_plan
from ranvier.export.checks import RoundingSettings, Weights
from ranvier.export.subject import Subject
from ranvier.plan import operations as ops
from ranvier.plan.operands import Value
from ranvier.preprocessing.transform import transform_inputs
from ranvier.recipe.file_layout import list_tensors
from ranvier.system.jit import compiled

_GROUP = 4
_SAMPLES = 2**16
_LEAST_SAMPLES = 1000
_HELD_OUT = 5  # one sample in so many takes no part in the choice, and measures it
_ROUNDS = 200

log = logging.getLogger("ranvier")


class PermutingSettings(RoundingSettings, frozen=True, kw_only=True):
    """`permute` reorders the first layer's units, by their activations on the export's data."""

    permute: bool = False


@dataclass(frozen=True)
class Wiring:
    """The columns of the `tables` and the rows of their `readers` are runs of `period`, which move alike.

    The readers are dense layers, and the order is chosen for the first.
    """

    tables: tuple[str, ...]
    readers: tuple[str, ...]
    period: int

    def permute(self, weights: Weights, order: np.ndarray) -> Tensors:
        """The same network, whose unit `i` was `order[i]`. Factorisers and shared layers may be unfolded."""
        result = dict(weights)
        for name, tensor in weights.items():
            layer, _, kind = name.partition(".")
            if layer in self.tables or (layer in self.readers and kind.endswith("weights")):
                axis = -1 if layer in self.tables else 0
                places = np.arange(tensor.shape[axis]).reshape(-1, self.period)[:, order]
                result[name] = tensor.take(places.ravel(), axis)
        return result


def permute_weights(subject: Subject, settings: PermutingSettings, layout: Iterable[object] = ()) -> Weights:
    """The model's weights, reordered if the settings ask for it.

    Where the `layout` gives the first dense layer an `input_scale`, inputs that round to zero count as zero.
    """
    model = subject.model
    if not settings.permute:
        return model.weights
    plan = prediction_plan(model.recipe)
    wiring = trace_wiring(plan)
    if subject.data is None:
        raise InputError(
            "`permute` needs positions to choose the order of the units; give some with "
            f"{spell_option('data')}"
        )
    samples = sample_evenly(dataset := transform_inputs(model.recipe, model.fitted, subject.data), _SAMPLES)
    if len(samples) < _LEAST_SAMPLES:
        raise InputError(
            f"{dataset.name}: `permute` needs at least {_LEAST_SAMPLES:,} samples, not {len(samples):,}"
        )
    reader = wiring.readers[0]
    own = (each for each in list_tensors(layout) if each.name == f"{reader}.weights")
    # Half a step for a model that has rounded already, so that float error decides nothing.
    least = max((1 / each.input_scale for each in own if each.input_scale), default=0)
    least /= 1 + model.recipe.quantize
    value = find_dense_inputs(plan)[reader]
    batches = compute_activations(plan, value, model.weights, samples, subject.hardware)
    zeros = np.concatenate([(each == 0) | ((each > 0) & (each < least)) for each in batches])
    choosing, held_out = np.split(zeros, [len(zeros) - len(zeros) // _HELD_OUT])
    order = choose_order(choosing.reshape(-1, wiring.period))
    runs = held_out.reshape(-1, wiring.period)
    log.info(
        "%s",
        f"On {len(held_out):,} samples that were not used to choose the order, {runs.mean():.1%} of the "
        f"inputs of {reader} are zero. The permutation changes the share of all-zero groups of four from "
        f"{measure_zero_groups(runs):.1%} to {measure_zero_groups(runs[:, order]):.1%}.",
    )
    return wiring.permute(model.weights, order)


def trace_wiring(plan: ops.Plan) -> Wiring:
    """Follows the first dense layer's inputs back to their tables, and from there to all that read them."""

    def refuse(cause: str) -> InputError:
        return InputError(
            f"cannot permute: {cause}; `permute` needs a sparse layer whose units reach dense layers through "
            "only element-wise layers, `pairwise` and `concat`"
        )

    if not (dense_inputs := find_dense_inputs(plan)):
        raise refuse("the network has no dense layer")
    first, start = next(iter(dense_inputs.items()))
    tied, pending = set[Value](), [start]
    tables, readers, cuts = dict[str, None](), {first: None}, list[int]()
    while pending:
        if (value := pending.pop()) in tied:
            continue
        tied.add(value)
        if value is plan.outputs:
            raise refuse(f"the inputs of {first} are also among the network's outputs")
        for op in plan.operations:
            out, read = ops.value_written(op), ops.values_read(op)
            if isinstance(op, ops.SparseMatmul) and value is out:
                tables[op.weights.layer] = None
                cuts.append(op.weights.units)
            elif isinstance(op, ops.Matmul) and value is op.inputs:
                readers[op.weights.layer] = None
            elif value is out or value in read:
                if not isinstance(op, ops.Map | ops.Concat):
                    raise refuse(f"the inputs of {first} come from, or go to, a layer of another kind")
                pending += [op.out, *read]
                for piece in op.pieces if isinstance(op, ops.Concat) else ():
                    cuts += piece.start, piece.width
    period = math.gcd(*cuts)
    if period % _GROUP or period == _GROUP:
        raise InputError(
            f"cannot permute: the inputs of {first} can move only within blocks of {period}, but a block "
            f"must be two or more whole groups of {_GROUP}"
        )
    return Wiring(tuple(tables), tuple(readers), period)


def measure_zero_groups(zeros: np.ndarray) -> float:
    """The share of aligned groups of four columns that are all true."""
    return float(zeros.reshape(-1, _GROUP).all(axis=1).mean())


def choose_order(zeros: np.ndarray) -> np.ndarray:
    """An order of the columns of `zeros`, (rows, units), in which many aligned groups of four are all true.

    Each round takes one unit out of every group, and puts them back in the best of all ways. That covers
    swaps and cycles of any length, and never makes the count worse.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    padded = np.pad(zeros, [(0, -len(zeros) % 64), (0, 0)])
    bits = np.ascontiguousarray(np.packbits(padded, axis=0).T).view(np.int64)
    groups = np.arange(len(bits)).reshape(-1, _GROUP)
    numbers, counts = np.arange(len(groups)), np.empty((len(groups), len(groups)), np.int64)
    for turn in range(_ROUNDS):
        draws = random_bits(np.uint64(derive_key(0, "permute", turn)), numbers.astype(np.uint64))
        places = (draws % _GROUP).astype(np.int64)
        taken, members = groups[numbers, places], bits[groups]
        members[numbers, places] = -1
        _count_common_bits(counts, np.bitwise_and.reduce(members, axis=1), bits[taken])
        groups[numbers, places] = taken[linear_sum_assignment(counts, maximize=True)[1]]
    return groups.ravel()


@compiled
def _count_common_bits(counts: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """For each row of `left` and each of `right`. Arrays are int64: (n, n), and twice (n, words)."""
    for i in range(len(left)):
        for j in range(len(right)):
            one, other, total = left[i], right[j], 0
            for word in range(len(one)):
                total += count_bits(one[word] & other[word])
            counts[i, j] = total
