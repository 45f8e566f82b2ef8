"""The CPU backend: a plan becomes kernel calls, the calls become stages, and threads work through them."""

from ranvier.backends.cpu.executor import CpuExecutor as open_executor

__all__ = ["open_executor"]
