"""The networks that the CUDA tests train: all on a GPU, and a few on the slow stand-in."""

import pytest

from ranvier.backends.cuda.codegen import CodeGenerator, state_buffers
from tests.backends.cases import CASES, plan_of
from tests.backends.quantized import QUANTIZED
from tests.methods.table import COMBINED, METHODS

_METHODS = {
    name: recipe
    for name, recipe in (METHODS | COMBINED).items()
    if not recipe.workers and all(stage.suits_gpu for stage in plan_of(recipe).host_stages)
}
NETWORKS = CASES | QUANTIZED | {f"method-{name}": recipe for name, recipe in _METHODS.items()}

# `test_compiling.py` checks that these call every kernel that any network calls.
FOR_THE_STAND_IN = [
    *("activation-relu", "wide", "graph", "dropout", "softmax-many", "multilabel", "score-result-2.6"),
    *("sparse-adamw-clipped", "sparse-adamw-dense", "sparse-frozen", "halfkp-factorized", "two-tables"),
    *(
        "output-buckets",
        "psqt",
        "word-ranking",
        "layer-norm",
        "sampled-softmax",
        "rounded-stacks",
        "limits-by-row",
        "factorized-in-part",
    ),
    *("method-natural-ranking", "method-maxout-views", "method-self-adjusting", "method-skip-right"),
    *("method-sparse-dropout", "method-dense-max-norm", "method-penalized-chess"),
    "method-ranger-lite-chess",
]


def slow(*values):
    """Parameters of a test that the stand-in leaves out, unless RANVIER_THOROUGH is set."""
    return [pytest.param(value, marks=pytest.mark.slow_on_the_stand_in) for value in values]


def source_of(plan):
    return CodeGenerator(plan, state_buffers(plan), entries=1000).source
