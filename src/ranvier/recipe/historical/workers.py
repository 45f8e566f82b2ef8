"""The classic ways for threads to share a model, each thread with a minibatch of its own."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.operations import Plan, Sharing, SharingMode
from ranvier.recipe.optimizers.base import BaseOptimizer
from ranvier.recipe.section import Section


class Workers(Section, frozen=True, kw_only=True):
    """`count` workers take minibatches of `batch_size`. docs/methods.md describes each `mode`.

    Without `final_wait`, a worker that runs out of minibatches does not wait for the token.
    """

    mode: SharingMode
    count: Annotated[int, Meta(ge=1, le=1024)] = 2
    final_wait: bool = True

    def sharing(self, plan: Plan, optimizers: Iterable[BaseOptimizer]) -> Sharing:
        sharing = Sharing(self.mode, self.count, self.final_wait)
        if sharing.is_independent and plan.host_stages:
            raise InputError(
                f"{plan.host_stages[0].name} runs Python within a step, which {self.mode} workers cannot "
                'share; use the mode "synchronized"'
            )
        optimizers = list(optimizers)
        if sharing.is_independent and any(each.lookahead != 1 for each in optimizers):
            raise InputError(
                f"{self.mode} workers take their steps independently, so `lookahead` cannot reset all "
                'weights at the same time; use the mode "synchronized"'
            )
        if self.mode == "token-passing" and any(each.clip_weights or each.max_norm for each in optimizers):
            raise InputError(
                "token passing adds up steps that were taken separately, so `clip_weights` and `max_norm` "
                "cannot be enforced; use another mode"
            )
        return sharing
