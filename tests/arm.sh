#!/usr/bin/env bash
# Runs the tests on Python for 64-bit Arm, under QEMU. It needs qemu-user-static and micromamba, and passes its arguments to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

home=${RANVIER_ARM:-${TMPDIR:-/tmp}/ranvier-arm}
python=$home/py/bin/emulated-python
root=$home/py/aarch64-conda-linux-gnu/sysroot

if [ ! -e "$home/installed" ] || [ pyproject.toml -nt "$home/installed" ]; then
  [ -e "$home/py/bin/python3.11" ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --prefix "$home/py" \
    --platform linux-aarch64 --channel conda-forge python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
  python3 -m venv "$home/tools"
  "$home/tools/bin/pip" install --quiet uv
  # Later wheels of PyTorch for Arm need CUDA's libraries. MPI's launcher would start its ranks without the emulator.
  echo torch==2.8.0 >"$home/overrides.txt"
  printf '%s\n' mpich mpi4py nvidia-cuda-nvrtc nvidia-cuda-nvrtc-cu12 >"$home/excludes.txt"
  "$home/tools/bin/uv" pip install --quiet --target "$home/py/lib/python3.11/site-packages" --only-binary :all: \
    --python-platform aarch64-manylinux_2_28 --python-version 3.11 --requirements pyproject.toml --extra test \
    --overrides "$home/overrides.txt" --excludes "$home/excludes.txt"
  # Python takes this script for itself, so the processes that it starts are emulated too.
  printf '#!/bin/sh\nexec qemu-aarch64-static -cpu neoverse-n1 -L "%s" -0 "$0" "%s" "$@"\n' \
    "$root" "$home/py/bin/python3.11" >"$python"
  chmod +x "$python"
  # QEMU 7 shows the host's processor, which misleads LLVM and crashes onnxruntime. This is a Neoverse N1.
  mkdir -p "$root/proc"
  for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n' "$core"
  done >"$root/proc/cpuinfo"
  touch "$home/installed"
fi

export PYTHONPATH=$PWD/src
# The stand-in for a GPU is built with the host's compiler, so the emulated Python cannot load it.
exec "$python" -m pytest -p tests.time_limit --ignore tests/cuda "$@"
