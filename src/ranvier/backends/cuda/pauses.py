"""The points where a step returns to Python, between two of its CUDA graphs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ranvier.backends.cuda.launches import Buffer
from ranvier.plan.operands import Factorizer, Operand, Parameter
from ranvier.plan.operations import HostStage, LoadFeatures


@dataclass(frozen=True)
class StagePause:
    """A pause that runs a host stage after the first `after` launches. `buffers` hold its operands."""

    after: int
    stage: HostStage
    buffers: Mapping[Operand, Buffer]

    @property
    def used(self) -> list[Buffer]:
        return list(self.buffers.values())


@dataclass(frozen=True)
class Relisting:
    """A pause in which the host sorts the list of touched `rows`.

    It also adds the features that `loading.widen` returns, and their virtual rows.
    """

    after: int
    count: Buffer
    rows: Buffer
    loading: LoadFeatures
    factorizer: Factorizer | None
    tables: tuple[Parameter, ...]

    @property
    def used(self) -> list[Buffer]:
        return [self.count, self.rows]

    def relisted(self, touched: np.ndarray) -> np.ndarray:
        features = np.sort(touched[touched < self.loading.out.count])
        features = self.loading.widen(features) if self.loading.widen else features
        return (self.factorizer.list_rows(features) if self.factorizer else features).astype(np.uint32)


Pause = StagePause | Relisting
