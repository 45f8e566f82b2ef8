"""Leaves samples out of the backward pass. Their losses still count."""

from collections.abc import Mapping

import numpy as np

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import Operand, Value
from ranvier.plan.operations import HostStage, LoadTargets
from ranvier.recipe.losses import Loss, Ranking
from ranvier.recipe.registry import check_returned, get_registered
from ranvier.recipe.schedules import Schedule, hyperparameter


def skip_samples(
    builder: Builder, rule: float | Schedule | str, loss: Loss, outputs: Value, gradient: Value
) -> Value:
    """The loss's gradient, with zeros in the rows that the rule rejects."""
    if isinstance(loss, Ranking):
        raise InputError("the ranking loss already has no gradient for a pair that it gets right")
    builder.add(LoadTargets(targets := Value(loss.target_width(outputs.width))))
    if rule == "right":
        kept = loss.lower_mistakes(builder, outputs, targets)
    elif isinstance(rule, str):
        kept = _kept_by_user(builder, rule, outputs, targets)
    else:
        losses, least = loss.lower_losses(builder, outputs, targets), builder.setting(hyperparameter(rule))
        kept = builder.map(lambda each, least: np.where(each < least, 0, 1), losses, settings=[least])
    return builder.map(
        lambda g, kept: np.where(kept > 0, g, 0), gradient, builder.broadcast(kept, gradient.width)
    )


def _kept_by_user(builder: Builder, name: str, outputs: Value, targets: Value) -> Value:
    rejects, kept = get_registered(name, "rule", ["right"]), Value(1)

    def judge(settings: np.ndarray, arrays: Mapping[Operand, np.ndarray]) -> None:
        rejected = rejects(arrays[outputs], arrays[targets])
        arrays[kept][:, 0] = np.logical_not(
            check_returned(name, "one boolean per row", rejected, (len(arrays[kept]),))
        )

    builder.add(HostStage(f"the rule {name}", judge, (outputs, targets), (kept,)))
    return kept
