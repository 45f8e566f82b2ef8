"""The keys that every optimiser has, and the hooks that an optimiser can override."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from ranvier.plan.builder import AffineUse, Builder
from ranvier.plan.operands import Parameter, Setting, Value
from ranvier.plan.rules import Number
from ranvier.recipe.schedules import Schedule
from ranvier.recipe.section import Count, Name, NonNegative, Positive, Section

_Power = Annotated[int, Meta(ge=-30, le=30)]


@dataclass(frozen=True)
class Method:
    # From (gradient, *moments, rate, *settings) to (what to add to the weights, *moments).
    move: Callable[..., tuple[Number, ...]]
    settings: list[Setting]  # the rate first
    # Each moment's name, and the factor by which a step with no gradient would shrink it.
    moments: dict[str, Setting] = field(default_factory=dict)
    momentum: str | None = None  # the moment that moves the weights even in a step with no gradient
    nesterov: bool = False
    # From (*moments, rate, *settings) to all that momentum would yet add, where that is no geometric series.
    coast: Callable[..., Number] | None = None
    # In a serial run, the last moment is at least this times the square of each other one.
    least_square: Setting | None = None


class BaseOptimizer(Section, frozen=True, kw_only=True):
    """The keys that all optimisers have. docs/methods.md has each key's formula.

    A step multiplies the weights by `1 - learning_rate * weight_decay`, moves them, and then applies
    `l1_penalty`, `clip_weights` and `max_norm`, in that order.

    After every `lookahead_every` steps, a slow copy moves the fraction `lookahead` of the way to the weights,
    and the weights are then reset to it. Validation and models use the slow copy.

    With lazy `sparse_updates`, a table's row is updated only in batches that use it. The decay that its
    weights and moments have missed is applied first. The row then moves further, to make up for its missed
    momentum steps.
    """

    learning_rate: NonNegative | Schedule = 0.001
    rate_factor: NonNegative | Schedule = 1
    fan_in_power: Annotated[float, Meta(ge=0, le=1)] = 0
    input_norm_power: Literal[0, 1, 2] = 0
    random_rate_base: Annotated[float, Meta(ge=1, le=10)] = 3
    random_rate_powers: tuple[_Power, _Power] = (0, 0)
    row_rates: tuple[tuple[Count, NonNegative], ...] = ()
    weight_decay: NonNegative | Schedule = 0
    l1_penalty: NonNegative | Schedule = 0
    l2_penalty: NonNegative | Schedule = 0
    clip_weights: Positive | Schedule | None = None
    max_norm: Positive | Schedule | None = None
    clip_gradients: Positive | Schedule | None = None
    averaging: Annotated[float, Meta(gt=0, le=1)] | Schedule = 1
    average_every: Count = 5
    lookahead: Annotated[float, Meta(gt=0, le=1)] = 1
    lookahead_every: Count = 5
    transform: Name | None = None
    sparse_updates: Literal["lazy", "dense"] = "lazy"

    @property
    def needs_layers(self) -> bool:
        """Whether it reads a layer's inputs or output gradients, and not just its gradients."""
        return bool(self.input_norm_power)

    def lower_gradients(self, builder: Builder, use: AffineUse) -> Value:
        """Add a layer's gradients, and return the output gradients of the layer below."""
        return builder.add_gradients(use)

    @classmethod
    def lower_directions(cls, builder: Builder, optimizers: Mapping[Parameter, Any]) -> None:
        """Replace the finished gradients of all parameters that this type trains."""

    def _method(self) -> Method:
        raise NotImplementedError
