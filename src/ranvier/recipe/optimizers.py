"""Optimisers. Each gives its move as a rule; weight decay, clipping and laziness are common to all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import LOSS_SCALE, Clock, Parameter, Setting
from ranvier.plan.operations import CatchUp, Factors, RunningLog, Update
from ranvier.plan.rules import Number, Rule
from ranvier.recipe.schedules import Schedule, highest, setting
from ranvier.recipe.table import Count, NonNegative, Positive, ShareBelowOne, Table


@dataclass(frozen=True)
class _Method:
    # From (gradient, *moments, *settings) to (what to add to the weights, *moments).
    move: Callable[..., tuple[Number, ...]]
    settings: list[Setting]
    # Each moment's name, and the factor by which a step with no gradient would shrink it.
    moments: dict[str, Setting] = field(default_factory=dict)


class BaseOptimizer(Table, frozen=True, kw_only=True):
    """A step multiplies the weights by `1 - learning_rate * weight_decay`, moves them, and clips them.

    `l2_penalty` is scikit-learn's `alpha`: the gradient is that of a batch's summed loss plus half the
    penalty times the squared weights, biases excepted. The reported loss leaves it out.

    `row_rates` lists (rows, factor): a table's first so many rows, or those after the pair before, move by
    that factor. Words are numbered by falling frequency, so these are tiers of frequency.

    With lazy `sparse_updates`, a table's row is stepped only in batches that use it, after catching up on
    the decay of its weights and moments. The moves it would have made on leftover momentum are dropped.
    """

    learning_rate: NonNegative | Schedule = 0.001
    weight_decay: NonNegative = 0
    l2_penalty: NonNegative = 0
    clip_weights: Positive | None = None
    row_rates: tuple[tuple[Count, NonNegative], ...] = ()
    sparse_updates: Literal["lazy", "dense"] = "lazy"

    def lower(self, builder: Builder, parameter: Parameter, is_table: bool) -> None:
        if highest(self.learning_rate) * self.weight_decay >= 1:
            raise InputError("learning_rate times weight_decay must be below 1, or a step erases the weights")
        method = self._method()
        rate, factors = setting(self.learning_rate), self._factors(parameter, is_table)

        def kept(clock: Clock) -> Number:
            return 1 - rate(clock) * self.weight_decay

        def step(gradient: Number, weights: Number, *others: Number) -> tuple[Number, ...]:
            *arguments, kept_share, loss_scale = others
            if self.l2_penalty and len(parameter.shape) == 2:
                gradient = gradient + self.l2_penalty * loss_scale * weights
            factor = arguments.pop(len(method.moments)) if factors else None
            move, *moments = method.move(gradient, *arguments)
            move = move if factor is None else move * factor
            weights = (weights * kept_share if self.weight_decay else weights) + move
            if self.clip_weights:
                weights = np.clip(weights, -self.clip_weights, self.clip_weights)
            return weights, *moments

        moments = {f"{parameter.name}.{name}": factor for name, factor in method.moments.items()}
        settings = (*map(builder.setting, [*method.settings, kept]), LOSS_SCALE)
        catch_up = None
        if is_table and self.sparse_updates == "lazy":
            decays = {parameter.name: kept, **moments}
            before, after = (
                tuple(builder.setting(RunningLog(f"{name}.clock", decays[name], now)) for name in decays)
                for now in (False, True)
            )
            catch_up = CatchUp(f"{parameter.name}.seen", before, after)
        rule = Rule(step, 2 + len(moments) + bool(factors), len(settings))
        builder.add(Update(parameter, tuple(moments), rule, settings, catch_up, factors))

    def _factors(self, parameter: Parameter, is_table: bool) -> Factors | None:
        if not (self.row_rates and is_table):
            return None
        rows = np.ones(parameter.rows, np.float32)
        for stop, factor in sorted(self.row_rates, reverse=True):
            rows[:stop] = factor
        return Factors(rows, np.ones(parameter.units, np.float32))

    def _method(self) -> _Method:
        raise NotImplementedError


class SGD(BaseOptimizer, frozen=True, kw_only=True, tag="sgd"):
    """`u = momentum * u - rate * g`, then `w += u`, or with `nesterov`, `w += momentum * u - rate * g`.

    The velocity holds the rate, as scikit-learn's does. PyTorch's does not, so they differ under a schedule.
    """

    learning_rate: NonNegative | Schedule = 0.01
    momentum: ShareBelowOne = 0
    nesterov: bool = False

    def _method(self) -> _Method:
        if not self.momentum:
            if self.nesterov:
                raise InputError("`nesterov` needs a `momentum` above 0, such as 0.9")
            return _Method(lambda gradient, rate: (-rate * gradient,), [setting(self.learning_rate)])

        def move(gradient: Number, velocity: Number, rate: Number, momentum: Number) -> tuple[Number, ...]:
            velocity = momentum * velocity - rate * gradient
            return momentum * velocity - rate * gradient if self.nesterov else velocity, velocity

        friction = setting(self.momentum)
        return _Method(move, [setting(self.learning_rate), friction], {"velocity": friction})


class Adam(BaseOptimizer, frozen=True, kw_only=True, tag="adam"):
    """Adam (Kingma and Ba, 2015). With `weight_decay` it is PyTorch's AdamW."""

    beta1: ShareBelowOne = 0.9
    beta2: ShareBelowOne = 0.999
    epsilon: Positive = 1e-8
    bias_correction: bool = True

    def _method(self) -> _Method:
        rate = setting(self.learning_rate)

        def correction(beta: float, clock: Clock) -> Number:
            return 1 - beta ** (clock.earlier_steps + clock.step) if self.bias_correction else 1

        # Both corrections fold into the rate and epsilon, so the rule is the same with or without them.
        def corrected_rate(clock: Clock) -> Number:
            return rate(clock) * np.sqrt(correction(self.beta2, clock)) / correction(self.beta1, clock)

        def corrected_epsilon(clock: Clock) -> Number:
            return self.epsilon * np.sqrt(correction(self.beta2, clock))

        # 1 - beta is a setting of its own because float32 would lose most of its digits.
        shares = [setting(share) for share in (self.beta1, 1 - self.beta1, self.beta2, 1 - self.beta2)]
        moments = {"mean": shares[0], "square": shares[2]}
        return _Method(_adam_move, [corrected_rate, corrected_epsilon, *shares], moments)


def _adam_move(gradient: Number, mean: Number, square: Number, *settings: Number) -> tuple[Number, ...]:
    rate, epsilon, old_mean, new_mean, old_square, new_square = settings
    mean = old_mean * mean + new_mean * gradient
    square = old_square * square + new_square * gradient * gradient
    return -rate * mean / (np.sqrt(square) + epsilon), mean, square


Optimizer = SGD | Adam
