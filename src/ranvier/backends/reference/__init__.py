"""The definition of every operation, in NumPy and float64. The fast backends are tested against it."""

from ranvier.backends.reference.executor import ReferenceExecutor
from ranvier.plan.operations import Plan


def open_executor(plan: Plan, threads: int, partials: int) -> ReferenceExecutor:
    return ReferenceExecutor(plan)
