"""Before a run: each rank's share of its machine, the check that all have one job, and their strategy."""

import hashlib
import logging
import socket
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numba
import numpy as np

from ranvier.backends.cpu.kernels.simd import LANES
from ranvier.backends.engine import Hardware
from ranvier.cluster.codec import Codec
from ranvier.cluster.data_parallel import DataParallel
from ranvier.cluster.model_parallel import NARROW_UNITS, ModelParallel
from ranvier.cluster.profiler import Stopwatch
from ranvier.cluster.ranks import Ranks
from ranvier.cluster.rewrite import Team
from ranvier.cluster.strategy import Strategy
from ranvier.errors import InputError
from ranvier.plan.operations import Plan
from ranvier.recipe import Cluster, Recipe
from ranvier.recipe.members import strip_member
from ranvier.recipe.section import suggest_word
from ranvier.system.resources import available_cores, own_cores

log = logging.getLogger("ranvier")


def share_machine(hardware: Hardware, ranks: Ranks) -> Hardware:
    """A core that several ranks may run on is divided among them."""
    if ranks.size == 1:
        return hardware
    host = socket.gethostname()
    cores = own_cores()
    neighbours = {rank: theirs for rank, (at, theirs) in enumerate(ranks.gather((host, cores))) if at == host}
    users = Counter(core for theirs in neighbours.values() for core in theirs)
    share = int(sum(1 / users[core] for core in cores) + 1e-9)
    threads, ranks.is_crowded = min(max(1, share), available_cores()), not share
    partials = max(ranks.gather(max(1, hardware.partials // len(neighbours))))
    place = list(neighbours).index(ranks.rank)
    return replace(hardware, threads=hardware.threads or threads, partials=partials, place=place)


def compare(ranks: Ranks, own: Mapping[str, object]) -> None:
    """Raise an error unless every rank has the same values in `own`, and the same software versions."""
    if ranks.size == 1:
        return
    sources = sorted(path for kind in ("*.py", "*.cuh") for path in Path(__file__).parents[1].rglob(kind))
    versions = {
        "copy of Ranvier": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8],
        "version of Python": ".".join(map(str, sys.version_info[:2])),
        "version of NumPy": np.__version__,
        "version of Numba": numba.__version__,
    }
    (_, leaders), *others = ranks.gather((socket.gethostname(), versions | dict(own)))
    for rank, (host, theirs) in enumerate(others, 1):
        for what in leaders | theirs:
            if theirs.get(what) != leaders.get(what):
                raise InputError(
                    f"rank {rank} on {host} differs from rank 0 in its {what}: {theirs.get(what)}, not "
                    f"{leaders.get(what)}; give every rank the same command, files and installation"
                )


def choose_strategy(recipe: Recipe, plan: Plan, ranks: Ranks, hardware: Hardware) -> Strategy:
    settings = recipe.cluster
    layers = dict.fromkeys(strip_member(each.layer) for each in plan.model_parameters)
    if name := next((name for name in settings.layer_bits if name not in layers), None):
        raise InputError(
            f"recipe: cluster.layer_bits: no layer with weights is named {name!r}; "
            f"{suggest_word(name, layers)}"
        )
    if ranks.size == 1:
        return Strategy()
    if plan.sharing and plan.sharing.is_independent:
        raise InputError(
            f"{plan.sharing.mode} workers share one machine's memory, so they cannot be used with several "
            'ranks; remove `workers`, or use the mode "synchronized"'
        )
    team = _team(ranks, hardware)
    strategy: Strategy = DataParallel(team, settings)
    if settings.mode == "model":
        strategy = ModelParallel(team, settings, plan)
        if not strategy.split:
            raise InputError(
                f"no layer can be split among {ranks.size} ranks: a split layer needs at least one unit per "
                f"rank (a dense layer also needs more than {NARROW_UNITS} units), and no Python code may "
                'read its weights; use cluster.mode = "data"'
            )
    least, *_, most = sorted(ranks.gather(hardware.threads or 1))
    threads = f"{least}{f' to {most}' * (most != least)} thread{'s' * (most != 1)}"
    each = "a GPU" if hardware.device == "cuda" else threads
    log.info(f"{ranks.size} ranks, each with {each}: {settings.mode} parallel, in {settings.bits} bits.")
    return strategy


def split_model(plan: Plan, ranks: Ranks, hardware: Hardware) -> Strategy:
    """The strategy that splits a model among the ranks for prediction."""
    return ModelParallel(_team(ranks, hardware), Cluster(), plan) if ranks.size > 1 else Strategy()


def _team(ranks: Ranks, hardware: Hardware) -> Team:
    if hardware.device == "cuda":
        from ranvier.backends.cuda.device import open_device
        from ranvier.cluster.on_gpu import GpuCodec

        device = open_device(hardware.place)
        return Team(ranks, GpuCodec(device), Stopwatch(), len(set(ranks.gather(device.kind()))) > 1)
    return Team(ranks, Codec(), Stopwatch(), len(set(ranks.gather(LANES))) > 1)
