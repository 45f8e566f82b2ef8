"""Where a step returns to Python, between two of its graphs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ranvier.backends.cuda.launches import Buffer
from ranvier.plan.operands import Operand
from ranvier.plan.operations import HostStage


@dataclass(frozen=True)
class StagePause:
    """A host stage that comes after so many launches, and where its operands lie."""

    after: int
    stage: HostStage
    buffers: Mapping[Operand, Buffer]

    @property
    def used(self) -> list[Buffer]:
        return list(self.buffers.values())


@dataclass(frozen=True)
class Relisting:
    """Puts the touched `rows` in order, with the features that `widen` adds and their virtual rows."""

    after: int
    count: Buffer
    rows: Buffer
    virtual_of: np.ndarray
    widen: Callable[[np.ndarray], np.ndarray] | None

    @property
    def used(self) -> list[Buffer]:
        return [self.count, self.rows]

    def relisted(self, touched: np.ndarray) -> np.ndarray:
        real = np.sort(touched[touched < len(self.virtual_of)])
        real = self.widen(real) if self.widen else real
        return np.append(real, len(self.virtual_of) + np.unique(self.virtual_of[real])).astype(np.uint32)


Pause = StagePause | Relisting
