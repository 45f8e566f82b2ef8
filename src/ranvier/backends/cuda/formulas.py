"""Turns values and rules into CUDA expressions. This is the backend's only form of kernel fusion.

A value need not be stored. Its formula generates the code that computes one pack (1 or 4 adjacent floats) of
it from stored values, inside the kernel that reads it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ranvier.backends.cuda.launches import Buffer, Kernel, join_arguments
from ranvier.plan.operands import Value
from ranvier.plan.rules import Rule

Formula = Callable[["Scope"], str]


class Scope:
    """Collects the code that computes packs of `size` floats at a kernel's current `row` and `column`."""

    def __init__(self, kernel: Kernel, size: int, formulas: Mapping[Value, Formula], feed: Buffer) -> None:
        self.kernel, self.size = kernel, size
        self._formulas, self._feed = formulas, feed
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}

    @property
    def feed(self) -> str:
        return self.kernel.reads(self._feed)

    def value(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self.let(self._formulas[value](self))
        return self._names[value]

    def let(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.add(f"auto {name} = {expression};")
        return name

    def add(self, statement: str) -> None:
        self._lines.append(statement)

    def load(self, buffer: Buffer, offset: str) -> str:
        return f"load<{self.size}>({self.kernel.reads(buffer)} + {offset})"

    def store(self, buffer: Buffer, offset: str, pack: str) -> None:
        self.add(f"store({self.kernel.writes(buffer)} + {offset}, {pack});")

    def constant(self, number: float) -> str:
        # Written as a bit pattern, because CUDA has no literal for infinity without its headers.
        with np.errstate(over="ignore"):
            bits = np.float32(number).view(np.uint32)
        return f"splat<{self.size}>(__uint_as_float({bits:#x}u /* {number:g} */))"

    def apply(self, rule: Rule, arrays: Sequence[str], settings: Sequence[int]) -> list[str]:
        """Generate the code of a rule, and return the names of the variables that hold its results."""
        names: list[str] = []
        for step in rule.trace.steps:
            if step.kind == "array":
                expression = arrays[int(step.leaf)]
            elif step.kind == "setting":
                expression = f"splat<{self.size}>({self.feed}->setting({settings[int(step.leaf)]}))"
            elif step.kind == "constant":
                expression = self.constant(step.leaf)
            else:
                expression = f"{step.kind}({join_arguments(*(names[operand] for operand in step.operands))})"
            names.append(self.let(expression))
        return [names[result] for result in rule.trace.results]

    def function(self, parameters: str, result: str = "") -> str:
        """Return the collected statements as the source of a C++ lambda."""
        lines = [*self._lines, f"return {result};"]
        return f"[&]({parameters}) {{\n" + "".join(f"    {line}\n" for line in lines) + "}"


def cell(value: Value) -> str:
    """Return the expression for the current pack's offset in a stored value."""
    return f"row * {value.width} + column"
