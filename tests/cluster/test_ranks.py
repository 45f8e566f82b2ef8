"""Many checks within each job, for starting one takes seconds. RANVIER_THOROUGH=1 runs all in each."""

import shutil
from importlib import resources

import pytest

from tests.backends.test_cpu_processes import AVX2, has_avx2
from tests.cluster.launching import OPEN_MPI, assert_pass, mpiexec, on_ranks
from tests.cuda.test_compiling import compiled
from tests.tiers import THOROUGH, thorough_only

try:
    from tests.cluster import faults, runs, steps
except (ImportError, RuntimeError):
    pytest.skip("needs mpi4py and an MPI library", allow_module_level=True)

# Between them these have every operation that a strategy rewrites, and every method that sums over the batch.
NETWORKS = [
    *("dropout", "graph", "frozen-and-biasless", "sparse-dropout", "sparse-adamw-dense", "word-ranking"),
    *(
        "clipped-two-tables",
        "averaged-chess",
        "synchronized",
        "self-adjusting-and-dense",
        "own-layer",
        "skip-right",
    ),
    *("natural-ranking", "dense-neurons-and-per-neuron", "sparse-sign-confidence", "dense-input-norm"),
    *("dense-max-norm", "dense-random-rates", "sparse-transform", "an-optimizer-a-layer", "layer-norm"),
    *("rounded-stacks", "limits-by-row", "penalized-chess", "ranger-lite-chess", "sampled-softmax"),
]
# More ranks than cores are slow, so each whole run is made once, and on two ranks unless more show more.
ON_MORE_RANKS = {
    3: (
        *(
            "data/chess",
            "model/dense",
            "data/words",
            "data/table",
            "streamed passes",
            "resumes_on_other_ranks/data",
        ),
        *("resumes_to_the_same_bytes/dense/data/16", "error feedback/lazy", "split_matrix"),
        *("every_row_once_and_only_a_share_read", "a_split_model_loads_saves_and_predicts"),
        "sends_less_than_twice_the_compressed_gradient",
    ),
    4: ("data/sparse", "model/chess", "fewer_rows_than_ranks/data", "fewer_rows_than_ranks/model"),
}
RANKS_FOR = {name: count for count, names in ON_MORE_RANKS.items() for name in names}


def of(module, names):
    return [f"{module}:{name}" for name in names]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_ranks_match_one_process(count, tmp_path):
    networks = [
        name for name in steps.CHECKS if THOROUGH or name.partition("/")[2] in NETWORKS[count - 2 :: 3]
    ]
    whole_runs = [name for name in runs.CHECKS if THOROUGH or RANKS_FOR.get(name, 2) == count]
    names = of("steps", networks) + of("runs", whole_runs)
    assert_pass(on_ranks(count), names + of("faults", faults.CHECKS) * (THOROUGH or count == 3), tmp_path)


@thorough_only
@pytest.mark.skipif(not OPEN_MPI.exists(), reason="install Debian's openmpi-bin")
def test_open_mpi(tmp_path):
    mpiexec()
    names = of("runs", ["data/chess", "model/dense", "compression_keeps_the_course/chess/data/8"])
    names += of("faults", ["an_error_within_a_step_leaves_a_checkpoint"])
    assert_pass(lambda *program: [OPEN_MPI, "-n", 2, *program], names, tmp_path, MPI4PY_LIBMPI="libmpi.so.40")


@thorough_only
@pytest.mark.skipif(not has_avx2(), reason="this processor lacks AVX2 or FMA")
def test_replicas_are_identical_with_and_without_avx512(tmp_path):
    """Bounds are checked on the second rank, which lets it share its compiled kernels with another test."""
    older = ["NUMBA_CPU_NAME=haswell", f"NUMBA_CPU_FEATURES={','.join(AVX2)}", "NUMBA_BOUNDSCHECK=1"]
    names = of("steps", ["data/clipped-two-tables", "model/clipped-two-tables", "data/dense-adamw-clipped"])
    names += of("steps", ["8-bits"])
    assert_pass(
        lambda *each: [mpiexec(), "-n", 1, *each, ":", "-n", 1, "env", *older, *each], names, tmp_path
    )


@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in for a GPU needs g++")
def test_ranks_with_gpus(tmp_path):
    names = ["sums", "turns", "data/clipped-two-tables", "model/dropout", "8-bits/sparse"]
    assert_pass(on_ranks(2), ["on_gpus"] if THOROUGH else of("on_gpus", names), tmp_path)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_gpus_codes_compile(architecture):
    source = (resources.files("ranvier.cluster") / "codes.cuh").read_text("utf-8")
    size, log = compiled(source, architecture)
    assert "error" not in log, log
    assert size > 0
