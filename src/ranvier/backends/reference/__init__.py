"""The definition of every operation, in NumPy and float64. The fast backends are tested against it."""

from ranvier.backends.engine import Hardware
from ranvier.backends.reference.executor import ReferenceExecutor
from ranvier.plan.operations import Plan


def open_executor(plan: Plan, hardware: Hardware) -> ReferenceExecutor:
    return ReferenceExecutor(plan)
