"""PLearn's natural gradient, with the low-rank estimator of Le Roux, Manzagol and Bengio (2007), in NumPy."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.builder import AffineUse, Builder
from ranvier.plan.operands import LOSS_SCALE, GradientOf, HostTensor, Operand, Parameter, Value
from ranvier.plan.operations import HostStage
from ranvier.recipe.optimizers.first_order import WithMomentum
from ranvier.recipe.schedules import Schedule, positive_hyperparameter, share_hyperparameter
from ranvier.recipe.section import NonNegative, Positive, ShareBelowOne

Grouping = Literal["neurons", "per-neuron", "per-input", "full"]
Arrays = Mapping[Operand, np.ndarray]
# From (the step's settings, a stage's arrays, a vector for each group) to their directions.
_Correct = Callable[[np.ndarray, Arrays, np.ndarray], np.ndarray]

_Size = Annotated[int, Meta(ge=1, le=1024)]
_LEAST_ADAPTIVE_DAMPING = 0.001


class ClassicNaturalGradient(WithMomentum, frozen=True, kw_only=True, tag="classic-natural"):
    """`SGD` on `(C + damping * I)⁻¹ g`, where `C = decay * C + g gᵀ` is cut to `rank` every `refresh_every`.

    `grouping` says what `g` is: one sample's output gradients in a layer ("neurons"), a unit's weights and
    bias ("per-neuron"), an input's weights ("per-input"), or all weights ("full"). "neurons" combines with
    either of the next two. `renormalize` turns the decayed sum into a mean, and so lengthens directions about
    `1 / (1 - decay)` times. With `adaptive_damping`, the smallest eigenvalue that was kept is the damping.
    """

    learning_rate: NonNegative | Schedule = 0.002
    grouping: Grouping | Annotated[tuple[Grouping, ...], Meta(min_length=1)] = "per-neuron"
    rank: _Size = 10
    refresh_every: _Size = 10
    decay: ShareBelowOne | Schedule = 0.99
    damping: Positive | Schedule = 1
    renormalize: bool = True
    adaptive_damping: bool = False

    @property
    def _groupings(self) -> set[str]:
        chosen: set[str] = {self.grouping} if isinstance(self.grouping, str) else {*self.grouping}
        if len(chosen - {"neurons"}) > 1 or {"full", "neurons"} <= chosen:
            raise InputError(
                'optimizer: the only groupings that can be combined are "neurons" with "per-neuron" or '
                '"per-input"'
            )
        return chosen

    @property
    def needs_layers(self) -> bool:
        return "neurons" in self._groupings or super().needs_layers

    def lower_gradients(self, builder: Builder, use: AffineUse) -> Value:
        if "neurons" not in self._groupings:
            return builder.add_gradients(use)
        out, units = Value(use.out_grads.width, use.out_grads.views), use.weights.units
        state, correct = self._correctors(builder, f"{use.weights.name}.neurons", 1, units)

        def correct_each_sample(settings: np.ndarray, arrays: Arrays) -> None:
            scale = settings[LOSS_SCALE] or 1  # the deltas are those of the batch's mean
            given = arrays[use.out_grads].reshape(-1, 1, units) / scale
            directions = [correct(settings, arrays, row) for row in given]
            arrays[out][...] = scale * np.reshape(directions, arrays[out].shape)

        builder.add(
            HostStage("classic natural gradient", correct_each_sample, (use.out_grads, *state), (out, *state))
        )
        return builder.add_gradients(replace(use, out_grads=out))

    @classmethod
    def lower_directions(cls, builder: Builder, optimizers: Mapping[Parameter, Self]) -> None:
        groups: dict[tuple[str, str], list[Parameter]] = defaultdict(list)
        for parameter, optimizer in optimizers.items():
            for grouping in optimizer._groupings - {"neurons"}:
                if parameter in builder.tables and optimizer.sparse_updates == "lazy":
                    raise InputError(
                        f'optimizer: the grouping "{grouping}" updates every row of {parameter.layer}; set '
                        'sparse_updates = "dense", or use "neurons" for that layer'
                    )
                groups[grouping, "" if grouping == "full" else parameter.layer].append(parameter)
        for (grouping, _), parameters in groups.items():
            optimizers[parameters[0]]._lower_group(builder, grouping, parameters)

    def _lower_group(self, builder: Builder, grouping: str, parameters: Sequence[Parameter]) -> None:
        """The gradients are stacked as rows, which is one long row for the whole network."""
        width = 1 if grouping == "full" else parameters[0].units
        if grouping != "full" and any(each.units != width for each in parameters):
            raise InputError(
                f'optimizer: the tensors of {parameters[0].layer} differ in width; use "full" for that layer'
            )
        ends = np.cumsum([each.rows * each.units // width for each in parameters])
        by_rows, gradients = grouping == "per-input", tuple(map(GradientOf, parameters))
        shape = (int(ends[-1]), width) if by_rows else (width, int(ends[-1]))
        state, correct = self._correctors(builder, f"{parameters[0].name}.{grouping}", *shape)

        def correct_gradients(settings: np.ndarray, arrays: Arrays) -> None:
            stacked = np.vstack([arrays[each].reshape(-1, width) for each in gradients], dtype=np.float64)
            directions = correct(settings, arrays, stacked if by_rows else stacked.T)
            parts = np.split(directions if by_rows else directions.T, ends[:-1])
            for gradient, part in zip(gradients, parts, strict=True):
                arrays[gradient][...] = part.reshape(arrays[gradient].shape)

        operands: tuple[Operand, ...] = (*gradients, *state)
        builder.add(HostStage("classic natural gradient", correct_gradients, operands, operands))

    def _correctors(
        self, builder: Builder, name: str, groups: int, length: int
    ) -> tuple[list[HostTensor], _Correct]:
        # A vector has no more axes than numbers, and the damping must not adapt to one that is empty.
        room = min(self.rank, length) + self.refresh_every
        shapes = {
            "factor": (groups, room, length),
            "gram": (groups, room, room),
            "damping": (groups,),
            "calls": (1,),
        }
        state = [HostTensor(f"{name}.{key}", shape) for key, shape in shapes.items()]
        columns = [
            builder.setting(share_hyperparameter("decay", self.decay)),
            builder.setting(positive_hyperparameter(self.damping)),
        ]

        def correct(settings: np.ndarray, arrays: Arrays, vectors: np.ndarray) -> np.ndarray:
            if not np.abs(vectors).max() < 1e30:  # the run has diverged, as its loss will show
                return vectors
            return self._directions([arrays[each] for each in state], vectors, *settings[columns])

        return state, correct

    def _directions(
        self, state: list[np.ndarray], vectors: np.ndarray, decay: float, damping: float
    ) -> np.ndarray:
        """`C` is `FᵀF`, and `gram` is `FFᵀ`. The rows of `F` that are not in use are zero."""
        factor, gram, adapted, calls = state
        rank = factor.shape[1] - self.refresh_every
        place = rank + int(calls[0]) % self.refresh_every
        calls += 1
        used, small = factor[:, : place + 1], gram[:, : place + 1, : place + 1]
        used *= np.sqrt(decay)
        small *= decay
        used[:, place] = vectors
        small[:, place] = small[:, :, place] = (used @ used[:, place, :, np.newaxis])[..., 0]
        identity = np.eye(place + 1)
        # The second term keeps the system solvable where rounding would swallow the damping.
        dampings = np.where(adapted > 0, adapted, damping) + 1e-15 * small.trace(axis1=1, axis2=2)
        mix = np.linalg.solve(small + dampings[:, np.newaxis, np.newaxis] * identity, identity[place])
        if self.renormalize:
            mix *= (1 - decay ** calls[0]) / (1 - decay)
        directions = (mix[:, np.newaxis] @ used)[:, 0]
        if place + 1 == factor.shape[1]:
            values, axes = np.linalg.eigh(gram)
            kept = np.maximum(values[:, -rank:], 0)
            factor[:, :rank] = axes[:, :, -rank:].mT @ factor
            factor[:, rank:] = gram[...] = 0
            gram[:, range(rank), range(rank)] = kept
            if self.adaptive_damping:
                adapted[:] = np.maximum(kept[:, 0], _LEAST_ADAPTIVE_DAMPING)
        return np.asarray(directions)
