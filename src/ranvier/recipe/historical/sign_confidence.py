"""Sign-confidence steps, PLearn's "pvgrad". They run in NumPy."""

from collections.abc import Mapping
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import STEP, GradientOf, HostTensor, Operand, Parameter, RowsOf
from ranvier.plan.operations import HostStage
from ranvier.recipe.optimizers.base import BaseOptimizer, Method
from ranvier.recipe.schedules import Schedule, hyperparameter, share_hyperparameter
from ranvier.recipe.section import Count, NonNegative, Positive, Share

# For each weight: its step, the sign of its last move, and the count, sum and sum of squares of the
# gradients since then.
_PLANES = 5


class SignConfidence(BaseOptimizer, frozen=True, kw_only=True, tag="sign-confidence"):
    """A weight waits until the sign of its mean gradient is known with `confidence`, and then takes a step.

    The step is `learning_rate` times the weight's own size, which starts at 1, is multiplied by `grow` when
    the sign repeats and by `shrink` when it flips, and stays between `min_size` and `max_size`. More than
    `min_count` gradients are collected first. If `random`, the weight then always moves, with a randomly
    drawn sign.
    """

    learning_rate: NonNegative | Schedule = 0.001
    confidence: Annotated[float, Meta(ge=0.5, lt=1)] | Schedule = 0.8
    grow: Annotated[float, Meta(ge=1, le=100)] | Schedule = 1.2
    shrink: Share | Schedule = 0.5
    min_size: Positive | Schedule = 0.5
    max_size: Positive | Schedule = 10
    min_count: Count = 2
    random: bool = False

    def _method(self) -> Method:
        return Method(lambda step, rate: (-rate * step,), [hyperparameter(self.learning_rate)])

    @classmethod
    def lower_directions(cls, builder: Builder, optimizers: Mapping[Parameter, Self]) -> None:
        for parameter, optimizer in optimizers.items():
            optimizer._lower_steps(builder, parameter)

    def _lower_steps(self, builder: Builder, parameter: Parameter) -> None:
        from scipy.special import ndtri  # SciPy is slow to import

        if not callable(self.min_size) and not callable(self.max_size) and self.min_size > self.max_size:
            raise InputError("optimizer: `min_size` is above `max_size`")
        confidence, key = share_hyperparameter("confidence", self.confidence), builder.random_key()
        sizes = map(hyperparameter, (self.grow, self.shrink, self.min_size, self.max_size))
        columns = [*map(builder.setting, [lambda clock: ndtri(np.maximum(confidence(clock), 0.5)), *sizes])]
        gradient, rows = GradientOf(parameter), [RowsOf(parameter)] * (parameter in builder.tables)
        state = HostTensor(f"{parameter.name}.confidence", (_PLANES, *parameter.shape))

        def decide(settings: np.ndarray, arrays: Mapping[Operand, np.ndarray]) -> None:
            used = arrays[rows[0]] if rows else slice(None)
            generator = np.random.Generator(np.random.Philox(key=key << 64 | int(settings[STEP])))
            draws = generator.standard_normal(arrays[gradient].shape) if self.random else None
            own = arrays[state][:, used]
            with np.errstate(invalid="ignore"):  # a diverged run shows in its loss
                arrays[gradient][...] = _steps(
                    own, arrays[gradient], draws, self.min_count, *settings[columns]
                )
            if rows:
                arrays[state][:, used] = own

        builder.add(HostStage("sign-confidence", decide, (gradient, *rows, state), (gradient, state)))


def _steps(
    state: np.ndarray, gradient: np.ndarray, draws: np.ndarray | None, min_count: int, *settings: float
) -> np.ndarray:
    """Each weight's signed size, or zero where it waits. `state` is brought up to date."""
    threshold, grow, shrink, min_size, max_size = settings
    size, last_sign, count, total, squares = state
    count += 1
    total += gradient
    squares += np.square(gradient, dtype=np.float64)
    # The standard error of the sum, so that nothing is divided by a variance of zero.
    error = np.sqrt(np.maximum(count * squares - total * total, 0) / np.maximum(count - 1, 1))
    if draws is None:
        sign = np.sign(total) * (np.abs(total) >= threshold * error)
    else:
        sign = np.sign(total - draws * error)
    sign *= count > min_count
    turn, moves = sign * last_sign, sign != 0
    adapted = np.where(last_sign == 0, 1, size * np.where(turn > 0, grow, shrink))
    np.copyto(size, adapted.clip(min_size, max_size), where=moves)
    np.copyto(last_sign, sign, where=moves)
    state[2:] *= ~moves
    return np.asarray(sign * size)
