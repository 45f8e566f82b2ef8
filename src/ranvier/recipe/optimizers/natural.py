"""Natural gradient (Povey, Zhang and Khudanpur, 2015), which whitens inputs and output gradients.

A covariance is modelled as `Rᵀ diag(d) R + ρI`. Its smoothed inverse is, up to a scale, `I - PPᵀ`, so
whitening is two thin products on the tuned path. Only the occasional refresh of `P` runs in NumPy.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.plan.builder import AffineUse, Builder
from ranvier.plan.initial import Given
from ranvier.plan.operands import LOSS_SCALE, Clock, HostTensor, Operand, Parameter, Value
from ranvier.plan.operations import HostStage, Piece, WeightGradient
from ranvier.plan.rules import Number
from ranvier.recipe.optimizers.first_order import WithMomentum
from ranvier.recipe.schedules import Schedule, hyperparameter, positive_hyperparameter
from ranvier.recipe.section import Count, NonNegative, Positive, ShareBelowOne

_Rank = Annotated[int, Meta(ge=0, le=1024)]
_EARLY_STEPS = 10
_FIRST_REFRESHES = 3
_FLOOR = 1e-10
_LEAST_SHARE_OF_LARGEST = 5e-4


@dataclass(frozen=True)
class _Whitened:
    rows: Value
    ones: Value | None  # what became of the column of ones that stands for the bias
    before: list[Value]
    after: list[Value]


class NaturalGradient(WithMomentum, frozen=True, kw_only=True, tag="natural"):
    """`SGD` on gradients made from whitened inputs and output gradients, rescaled to their original norms.

    The covariances have the ranks `input_rank` and `delta_rank`, remember about `memory` samples, and are
    refreshed after the first ten steps and then every `refresh_every`. A table's inputs are not whitened.
    Kaldi's ranks of 20 and 80, refreshed every 4 steps, cost more and learned no faster in our benchmark.
    """

    learning_rate: NonNegative | Schedule = 0.03
    momentum: ShareBelowOne | Schedule = 0.9
    input_rank: _Rank = 16
    delta_rank: _Rank = 32
    refresh_every: Count = 16
    smoothing: NonNegative | Schedule = 4
    memory: Positive | Schedule = 2000

    @property
    def needs_layers(self) -> bool:
        return True

    def lower_gradients(self, builder: Builder, use: AffineUse) -> Value:
        name, units = use.weights.name, use.weights.units
        deltas = self._whiten(builder, f"{name}.deltas", use.out_grads, units, self.delta_rank, scaled=True)
        inputs = None
        if isinstance(use.inputs, Value):
            width, has_bias = use.inputs.width, bool(use.bias)
            inputs = self._whiten(builder, f"{name}.inputs", use.inputs, width, self.input_rank, has_bias)
        # The norms span the batch, so waiting for them here would cut the backward pass in two.
        builder.after_backward.append(lambda: _add_gradients(builder, use, inputs, deltas))
        return use.out_grads

    def _whiten(
        self,
        builder: Builder,
        name: str,
        value: Value,
        width: int,
        rank: int,
        ones: bool = False,
        scaled: bool = False,
    ) -> _Whitened | None:
        """Each run of `width` columns is a row to whiten. `scaled` rows are divided by the batch's weight."""
        if not (rank := min(rank, width + ones - 1)):
            return None
        is_new = not builder.has(f"{name}.projection")
        shapes = {"projection": (width, rank)} | ({"projection_of_ones": (1, rank)} if ones else {})
        projection, *of_ones = parameters = [
            builder.shared(Parameter(f"{name}.{key}", shape, Given(0), auxiliary=True))
            for key, shape in shapes.items()
        ]
        views = []
        for start in range(0, value.width, width):
            view = builder.concat(
                Piece(value, start, width), views=value.views if width == value.width else 1
            )
            parts = builder.matmul(view, projection, *of_ones)
            views.append(builder.map(operator.sub, view, builder.matmul_transposed(parts, projection)))
        rows = builder.concat(*views)
        if is_new:
            self._lower_refresh(builder, name, value, parameters, scaled)
        if not ones:
            return _Whitened(rows, None, [value], [rows])
        lost = builder.matmul_transposed(parts, of_ones[0])
        old, new = builder.map(lambda x: np.where(x > 0, 1, 1), lost), builder.map(lambda x: 1 - x, lost)
        return _Whitened(rows, new, [value, old], [rows, new])

    def _lower_refresh(
        self, builder: Builder, name: str, value: Value, projections: list[Parameter], scaled: bool
    ) -> None:
        (width, rank), ones = projections[0].shape, len(projections) - 1
        basis, spectrum = (
            HostTensor(f"{name}.basis", (rank, width + ones)),
            HostTensor(f"{name}.spectrum", (rank + 1,)),
        )
        smoothing, memory = (
            builder.setting(hyperparameter(self.smoothing)),
            builder.setting(positive_hyperparameter(self.memory)),
        )

        def refresh(settings: np.ndarray, arrays: Mapping[Operand, np.ndarray]) -> None:
            rows = arrays[value].reshape(-1, width)
            if ones:
                rows = np.column_stack([rows, np.ones(len(rows), rows.dtype)])
            if scaled and settings[LOSS_SCALE]:  # or they would sink below the floors
                rows = rows / float(settings[LOSS_SCALE])
            estimate = Covariance(arrays[basis], arrays[spectrum])
            estimate.learn(rows, settings[memory])
            whole = estimate.projection(settings[smoothing])
            for parameter, part in zip(projections, np.split(whole, [width]), strict=False):
                arrays[parameter][...] = part

        def is_due(clock: Clock) -> Number:
            return (clock.step <= _EARLY_STEPS) | (clock.step % self.refresh_every == 0)

        reads = value, basis, spectrum
        writes: tuple[Operand, ...] = (basis, spectrum, *projections)
        stage = HostStage(
            "natural gradient", refresh, reads, writes, when=builder.setting(is_due), suits_gpu=True
        )
        builder.before_updates.append(stage)


def _add_gradients(
    builder: Builder, use: AffineUse, inputs: _Whitened | None, deltas: _Whitened | None
) -> None:
    sides = [side for side in (inputs, deltas) if side]
    squares = [builder.sum_of_squares(*terms) for side in sides for terms in (side.before, side.after)]

    def rescale(value: Number, *sums: Number) -> Number:
        for before, after in zip(sums[::2], sums[1::2], strict=True):
            value = value * np.sqrt(before / np.maximum(after, 1e-30))
        return value

    scaled = builder.map(rescale, deltas.rows if deltas else use.out_grads, settings=squares)
    if inputs and inputs.ones and use.bias:
        builder.add(WeightGradient(use.bias, inputs.ones, scaled))
    plain_bias = None if inputs else use.bias
    builder.add_gradients(AffineUse(use.weights, plain_bias, inputs.rows if inputs else use.inputs, scaled))


class Covariance:
    """An estimate, changed in place: `basis` is R, and `spectrum` is d and then ρ. Both start at zero."""

    def __init__(self, basis: np.ndarray, spectrum: np.ndarray) -> None:
        self._basis, self._spectrum = basis, spectrum

    def learn(self, rows: np.ndarray, memory: float) -> None:
        with np.errstate(over="ignore"):
            mean_square = float(np.vdot(rows, rows)) / len(rows)
        if not mean_square < 1e30:  # the run has diverged, as its loss will show
            return
        is_first = not self._spectrum[-1]
        if is_first:
            self._basis[:] = np.linalg.qr(np.random.default_rng(0).standard_normal(self._basis.shape).T)[0].T
            self._spectrum[:] = _FLOOR
        for _ in range(_FIRST_REFRESHES if is_first else 1):
            self._refresh(rows, mean_square, -np.expm1(-len(rows) / memory))

    def projection(self, smoothing: float) -> np.ndarray:
        d, rho = self._spectrum[:-1], max(self._spectrum[-1], _FLOOR)
        beta = rho * (1 + smoothing) + smoothing * d.sum() / self._basis.shape[1]
        return np.asarray(self._basis.T * np.sqrt(d / (d + beta)))

    def _refresh(self, rows: np.ndarray, mean_square: float, share: float) -> None:
        (rank, width), d, rho = self._basis.shape, self._spectrum[:-1], self._spectrum[-1]
        seen = (rows @ self._basis.T.astype(rows.dtype)).T @ rows
        y = (
            share / len(rows) * seen.astype(np.float64)
            + ((1 - share) * (d + rho))[:, np.newaxis] * self._basis
        )
        squares, vectors = np.linalg.eigh(y @ y.T)
        if squares[0] > 1e-9 * squares[-1]:
            s = np.sqrt(squares[::-1])
            self._basis[:] = (vectors[:, ::-1] / s).T @ y
        else:  # squaring has lost the small values, and the basis would not be orthonormal
            _, s, self._basis[:] = np.linalg.svd(y, full_matrices=False)
        rho = (share * mean_square + (1 - share) * (width * rho + d.sum()) - s.sum()) / (width - rank)
        self._spectrum[:] = *np.maximum(s - rho, _FLOOR), max(rho, _FLOOR, _LEAST_SHARE_OF_LARGEST * s[0])
