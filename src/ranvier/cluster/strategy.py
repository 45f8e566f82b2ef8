"""How a run's work and tensors are shared among ranks. This base class is for a single process."""

import zlib
from collections.abc import Callable, Mapping

import numpy as np

from ranvier.backends.engine import Hardware, Learner, Predictor
from ranvier.backends.executor import Tensors
from ranvier.cluster.profiler import Stopwatch
from ranvier.cluster.ranks import ALONE, Ranks
from ranvier.cluster.tensors import Tensor, receive, with_whole
from ranvier.data import Dataset
from ranvier.errors import InputError, TrainingError
from ranvier.plan.operations import Plan


class Strategy:
    """Methods take the plan of one process, and give or take this rank's part of each tensor."""

    splits_batch = False

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self.ranks, self.stopwatch = ranks, Stopwatch()

    @property
    def of_models(self) -> "Strategy":
        """The strategy that a trained model uses."""
        return Strategy()

    def step(self, plan: Plan) -> Plan:
        """The plan that this rank runs."""
        return plan

    def part_of(self, plan: Plan) -> Plan:
        """A plan whose tensors have the shapes of this rank's."""
        return plan

    def learner(self, plan: Plan, seed: int, hardware: Hardware) -> Learner:
        return Learner(self.step(plan), seed, hardware)

    def predictor(self, plan: Plan, weights: Mapping[str, np.ndarray], hardware: Hardware) -> Predictor:
        return Predictor(plan, weights, hardware)

    def split_tensors(self, plan: Plan) -> set[str]:
        """The names of the tensors that are split by columns among the ranks."""
        return set()

    def own(self, plan: Plan, tensors: Mapping[str, Tensor]) -> Tensors:
        """This rank's part of each tensor, from a file that the leader has opened."""
        split = self.split_tensors(plan)
        return {name: receive(self.ranks, tensor, name in split) for name, tensor in tensors.items()}

    def with_whole(
        self, plan: Plan, function: Callable[..., None], *groups: Mapping[str, np.ndarray]
    ) -> None:
        """Call a function on the leader alone, with each group as `Tensor`s of their whole size."""
        with self.ranks.together():
            with_whole(self.ranks, function, groups, self.split_tensors(plan).__contains__)

    def check_same_data(self, source: Dataset) -> None:
        """Check that all ranks have the same data. Otherwise a split model would mix different samples."""
        if self.ranks.size == 1:
            return
        with self.ranks.together():
            leaders, *others = self.ranks.gather(source.fingerprint)
            if rank := next((rank for rank, theirs in enumerate(others, 1) if theirs != leaders), None):
                raise InputError(
                    f"rank {rank} has different data from rank 0; a split model needs the same samples on "
                    "every rank"
                )

    def check_replicas(self, plan: Plan, state: Tensors) -> None:
        if self.ranks.size == 1:
            return
        split = self.split_tensors(plan)
        own = {
            each.name: zlib.crc32(state[each.name].data)
            for each in plan.model_parameters
            if each.name not in split
        }
        leaders, *others = self.ranks.gather(own)
        for rank, theirs in enumerate(others, 1):
            if name := next((name for name in leaders if leaders[name] != theirs[name]), None):
                raise TrainingError(
                    f"rank {rank}'s copy of {name} now differs from rank 0's. Your own transforms and "
                    "callbacks must behave the same on every rank, and the machines must round numbers in "
                    "the same way"
                )
