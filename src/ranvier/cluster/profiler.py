"""Where a step's time goes, and whether the ranks are worth it. docs/cluster.md has the model."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# Only the first shrinks when ranks share a batch. Waiting includes encoding and decoding.
Phase = Literal["gradients", "updates", "waiting"]

_ENOUGH_SECONDS = 2
_WORTH_SAYING = 1.05


class Stopwatch:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds: dict[Phase, float] = {"gradients": 0, "updates": 0, "waiting": 0}
        self._phase: Phase = "gradients"
        self._since = time.perf_counter()

    def switch(self, phase: Phase) -> Phase:
        """Gives the phase that has ended."""
        now, ended = time.perf_counter(), self._phase
        self._seconds[ended] += now - self._since
        self._phase, self._since = phase, now
        return ended

    def read(self) -> dict[Phase, float]:
        self.switch(self._phase)
        return dict(self._seconds)


@dataclass
class Profiler:
    """Sums over a run's bursts, of the rank that waited least in each. The others also waited for it."""

    splits_batch: bool
    ranks: int = 1
    bursts: int = 0
    steps: int = 0
    samples: int = 0

    def __post_init__(self) -> None:
        self._seconds: Counter[Phase] = Counter()
        self._has_advised = False

    def add(self, by_rank: Sequence[dict[Phase, float]], steps: int, samples: int) -> None:
        self.ranks, self.bursts = len(by_rank), self.bursts + 1
        if self.bursts > 1:  # the first one compiles
            self._seconds.update(min(by_rank, key=lambda each: each["waiting"]))
            self.steps, self.samples = self.steps + steps, self.samples + samples

    def advice(self, is_last_chance: bool) -> str | None:
        """Given once, when enough has been measured, and only if one rank would be faster."""
        total = self._seconds.total()
        if self._has_advised or not self.steps or not (is_last_chance or total > _ENOUGH_SECONDS):
            return None
        self._has_advised = True
        shared, waiting = self._seconds["gradients"], self._seconds["waiting"]
        alone = self.ranks * shared + self._seconds["updates"]
        if total < _WORTH_SAYING * alone:
            return None
        finding = (
            f"One rank would be about {total / alone:.1f} times as fast as these {self.ranks} ranks, which "
            f"wait for each other {waiting / total:.0%} of the time."
        )
        if not self.splits_batch:
            return (
                f"{finding} A larger batch would not help, so split a model only if it does not fit in "
                "memory."
            )
        even = self.samples / self.steps * waiting / ((self.ranks - 1) * shared)
        return (
            f"{finding} They would be as fast as one rank at a batch_size of about "
            f"{float(f'{even:.2g}'):,.0f}."
        )
