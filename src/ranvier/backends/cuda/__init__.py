"""Runs a plan on an NVIDIA GPU: our kernels through NVRTC, cuBLAS, and one captured graph for the step."""

from ranvier.backends.cuda import device
from ranvier.backends.cuda.executor import CudaExecutor
from ranvier.backends.engine import Hardware
from ranvier.plan.operations import Plan


def open_executor(plan: Plan, hardware: Hardware) -> CudaExecutor:
    return CudaExecutor(plan, device.open_device(hardware.place))


def check_present(hardware: Hardware) -> None:
    device.open_device(hardware.place).close()
