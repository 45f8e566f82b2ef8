"""The NVIDIA GPU backend. It captures our kernels, compiled by NVRTC, and cuBLAS calls in CUDA graphs."""

from dataclasses import replace

from ranvier.backends.cuda import device
from ranvier.backends.cuda.executor import CudaExecutor
from ranvier.backends.engine import Hardware
from ranvier.plan.operations import Plan

_LEAST_TO_ROUND = 80  # an older card has no arithmetic in bf16 or TF32


def open_executor(plan: Plan, hardware: Hardware) -> CudaExecutor:
    gpu = device.open_device(hardware.place)
    return CudaExecutor(
        plan if gpu.capability >= _LEAST_TO_ROUND else replace(plan, precision="float32"), gpu
    )


def check_present(hardware: Hardware) -> None:
    device.open_device(hardware.place).close()
