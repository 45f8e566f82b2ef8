"""The optimisers whose move is one element-wise rule."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.operands import Clock, Setting
from ranvier.plan.rules import Number
from ranvier.recipe.optimizers.base import BaseOptimizer, Method
from ranvier.recipe.schedules import Schedule, hyperparameter, positive_hyperparameter, share_hyperparameter
from ranvier.recipe.section import NonNegative, Positive, ShareBelowOne


class WithMomentum(BaseOptimizer, frozen=True, kw_only=True):
    """`u = momentum * u - rate * g`, then `w += u`, or with `nesterov`, `w += momentum * u - rate * g`."""

    momentum: ShareBelowOne | Schedule = 0
    nesterov: bool = False

    def _method(self) -> Method:
        if not self.momentum:
            if self.nesterov:
                raise InputError("`nesterov` needs a `momentum` above 0, such as 0.9")
            return Method(lambda gradient, rate: (-rate * gradient,), [hyperparameter(self.learning_rate)])

        def move(gradient: Number, velocity: Number, rate: Number, momentum: Number) -> tuple[Number, ...]:
            velocity = momentum * velocity - rate * gradient
            return momentum * velocity - rate * gradient if self.nesterov else velocity, velocity

        friction = share_hyperparameter("momentum", self.momentum)
        return Method(
            move,
            [hyperparameter(self.learning_rate), friction],
            {"velocity": friction},
            "velocity",
            self.nesterov,
        )


class SGD(WithMomentum, frozen=True, kw_only=True, tag="sgd"):
    """`u = momentum * u - rate * g`, then `w += u`, or with `nesterov`, `w += momentum * u - rate * g`.

    The velocity `u` includes the learning rate, as in scikit-learn. In PyTorch it does not, so the results
    differ when the rate follows a schedule.
    """

    learning_rate: NonNegative | Schedule = 0.01


class RMSProp(WithMomentum, frozen=True, kw_only=True, tag="rmsprop"):
    """`r = decay * r + (1 - decay) * g²`, and then `SGD` on `g / (√r + epsilon)`."""

    decay: ShareBelowOne | Schedule = 0.9
    epsilon: Positive | Schedule = 1e-8

    def _method(self) -> Method:
        sgd = super()._method()

        def move(gradient: Number, square: Number, *others: Number) -> tuple[Number, ...]:
            *arguments, old, new, epsilon = others
            square = old * square + new * gradient * gradient
            step, *velocity = sgd.move(gradient / (np.sqrt(square) + epsilon), *arguments)
            return step, square, *velocity

        shares = _shares("decay", self.decay)
        settings = [*sgd.settings, *shares, positive_hyperparameter(self.epsilon)]
        return Method(move, settings, {"square": shares[0], **sgd.moments}, sgd.momentum, sgd.nesterov)


class Adam(BaseOptimizer, frozen=True, kw_only=True, tag="adam"):
    """Adam (Kingma and Ba, 2015). With `weight_decay` it is PyTorch's AdamW, and with `rectify` its RAdam.

    With a `negative_momentum` of `b`, two running means of the gradient are updated alternately, each with
    the decay `beta1²`. The step uses `((1 + b) * newer - b * older) / √((1 + b)² + b²)` (Xie and others,
    2021).
    """

    beta1: ShareBelowOne | Schedule = 0.9
    beta2: ShareBelowOne | Schedule = 0.999
    epsilon: Positive | Schedule = 1e-8
    bias_correction: bool = True
    rectify: bool = False
    negative_momentum: Annotated[float, Meta(ge=0, le=100)] = 0

    def _method(self) -> Method:
        beta2, new_square = _shares("beta2", self.beta2)
        means = self._two_means() if self.negative_momentum else self._one_mean()
        count = len(means.moments)

        def move(gradient: Number, *others: Number) -> tuple[Number, ...]:
            square, rate, epsilon, adapts, old, new, *settings = others[count:]
            direction, *moments = means.move(gradient, *others[:count], *settings)
            square = old * square + new * gradient * gradient
            return scale(direction, square, rate, epsilon, adapts), *moments, square

        def coast(*given: Number) -> Number:
            assert means.coast
            return scale(means.coast(*given[:count], *given[count + 6 :]), *given[count : count + 4])

        def scale(mean: Number, square: Number, rate: Number, epsilon: Number, adapts: Number) -> Number:
            root = np.sqrt(square) + epsilon
            return -rate * mean / (np.where(adapts > 0, root, 1) if self.rectify else root)

        adapts = self._rectification if self.rectify else hyperparameter(1)
        settings = [self._corrected_rate, self._corrected_epsilon, adapts, beta2, new_square, *means.settings]
        moments = means.moments | {"square": beta2}
        coasting = coast if means.coast else None
        return Method(
            move, settings, moments, means.momentum, coast=coasting, least_square=self._least_square
        )

    def _least_square(self, clock: Clock) -> Number:
        """A quarter of the Cauchy-Schwarz bound, so that it holds for two means too."""
        beta1, beta2 = (hyperparameter(each)(clock) for each in (self.beta1, self.beta2))
        return (1 - beta2) * np.maximum(beta2 - beta1**2, 0) / (1 - beta1) ** 2 / 4

    def _one_mean(self) -> Method:
        """This and `_two_means` have no rate, and give the direction that the gradients have in common."""

        def move(gradient: Number, mean: Number, old: Number, new: Number) -> tuple[Number, ...]:
            return (mean := old * mean + new * gradient), mean

        shares = _shares("beta1", self.beta1)
        return Method(move, shares, {"mean": shares[0]}, "mean")

    def _two_means(self) -> Method:
        beta1, b = share_hyperparameter("beta1", self.beta1), self.negative_momentum

        def move(gradient: Number, odd: Number, even: Number, *settings: Number) -> tuple[Number, ...]:
            is_odd, old, new = settings
            newer = old * np.where(is_odd > 0, odd, even) + new * gradient
            older: Number = np.where(is_odd > 0, even, odd)
            odd, even = np.where(is_odd > 0, newer, odd), np.where(is_odd > 0, even, newer)
            return ((1 + b) * newer - b * older) * (1 / math.hypot(1 + b, b)), odd, even

        def coast(odd: Number, even: Number, is_odd: Number, old: Number, new: Number) -> Number:
            newer: Number = np.where(is_odd > 0, odd, even)
            return ((odd + even) * (old / new) - b * newer) * (1 / math.hypot(1 + b, b))

        def decay(parity: int) -> Setting:
            return lambda clock: np.where(_count_steps(clock) % 2 == parity, beta1(clock) ** 2, 1)

        settings: list[Setting] = [
            lambda clock: _count_steps(clock) % 2,
            lambda clock: beta1(clock) ** 2,
            lambda clock: 1 - beta1(clock) ** 2,
        ]
        return Method(move, settings, {"odd_mean": decay(1), "even_mean": decay(0)}, "odd_mean", coast=coast)

    def _correction(self, beta: float | Schedule, clock: Clock, turns: int = 1) -> Number:
        """Both corrections fold into the rate and epsilon, so the rule is the same with or without them."""
        steps = turns * np.ceil(_count_steps(clock) / turns)
        return 1 - hyperparameter(beta)(clock) ** steps if self.bias_correction else 1

    def _corrected_rate(self, clock: Clock) -> Number:
        factor: Number = np.sqrt(self._correction(self.beta2, clock))
        if self.rectify:
            factor = np.where((rectification := self._rectification(clock)) > 0, factor * rectification, 1)
        turns = 2 if self.negative_momentum else 1
        return hyperparameter(self.learning_rate)(clock) * factor / self._correction(self.beta1, clock, turns)

    def _corrected_epsilon(self, clock: Clock) -> Number:
        """RAdam adds it to the uncorrected root."""
        factor = 1 if self.rectify else np.sqrt(self._correction(self.beta2, clock))
        return positive_hyperparameter(self.epsilon)(clock) * factor

    def _rectification(self, clock: Clock) -> Number:
        """RAdam's factor (Liu and others, 2020). It is zero while the squares are too few to be trusted."""
        beta, steps = hyperparameter(self.beta2)(clock), _count_steps(clock)
        longest = 2 / (1 - beta) - 1
        length = longest - 2 * steps * beta**steps / (1 - beta**steps)
        now, limit = (np.maximum(each, 5) for each in (length, longest))
        ratio = (now - 4) * (now - 2) * limit / ((limit - 4) * (limit - 2) * now)
        return np.where(length > 5, np.sqrt(ratio), 0)


def _count_steps(clock: Clock) -> np.ndarray:
    return clock.earlier_steps + clock.step


def _shares(key: str, decay: float | Schedule) -> list[Setting]:
    """`1 - decay` is a setting of its own because float32 would lose most of its digits."""
    old = share_hyperparameter(key, decay)
    return [old, lambda clock: 1 - old(clock)]
