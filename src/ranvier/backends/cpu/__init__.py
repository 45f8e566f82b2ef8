"""The CPU backend. It turns a plan into kernel calls, groups them into stages, and runs them on threads."""

from ranvier.backends.cpu.executor import CpuExecutor
from ranvier.backends.cpu.members import MembersExecutor
from ranvier.backends.engine import Hardware
from ranvier.plan.members import split_members
from ranvier.plan.operations import Plan
from ranvier.system.resources import available_cores


def open_executor(plan: Plan, hardware: Hardware) -> CpuExecutor | MembersExecutor:
    threads, members = hardware.threads or available_cores(), split_members(plan)
    if len(members) > 1:
        return MembersExecutor(members, threads, hardware.partials)
    return CpuExecutor(plan, threads, hardware.partials)
