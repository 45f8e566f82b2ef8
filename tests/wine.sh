#!/usr/bin/env bash
# Runs the tests on Python for Windows, under Wine. It needs wine and micromamba, and passes its arguments to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

home=${RANVIER_WINE:-${TMPDIR:-/tmp}/ranvier-wine}
# Wine's own C library lacks functions that NumPy calls. Microsoft's comes with conda-forge's Python.
export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;winedbg.exe=d'
export KMP_AFFINITY=disabled  # or PyTorch makes a call that Wine lacks

if [ ! -e "$home/installed" ] || [ pyproject.toml -nt "$home/installed" ]; then
  [ -e "$home/py/python.exe" ] || micromamba create --quiet --yes --prefix "$home/py" --platform win-64 --channel conda-forge python=3.11
  python3 -m venv "$home/tools"
  "$home/tools/bin/pip" install --quiet uv
  # Unlike pip, uv reads the requirements' conditions for the target. Later releases of the last two do not load under Wine 8.
  "$home/tools/bin/uv" pip install --quiet --target "$home/py/Lib/site-packages" --only-binary :all: \
    --python-platform windows --python-version 3.11 --requirements pyproject.toml --extra test safetensors==0.4.3 typer==0.20.0
  touch "$home/installed"
fi

export PYTHONPATH="Z:$PWD/src"
[ -z "${RANVIER_TEST_DATA:-}" ] || export RANVIER_TEST_DATA="Z:$RANVIER_TEST_DATA"
# Wine gives a program no usable streams unless they are pipes.
: | wine "$home/py/python.exe" -m pytest "$@" 2>&1 | cat
