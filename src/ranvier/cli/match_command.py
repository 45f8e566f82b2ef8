"""`ranvier match`."""

import json
from collections import Counter
from contextlib import closing
from typing import Annotated, Any

from typer import Argument, Option

from ranvier.cli import display, engine_options
from ranvier.cli.commands import AsJson, Seed
from ranvier.cli.engine_options import BookPath, GamesAtOnce, Timeout
from ranvier.errors import InputError
from ranvier.system.resources import available_cores

Bounds = tuple[float, float]


def match(
    engine_a: Annotated[
        str, Argument(metavar="ENGINE_A", help="A UCI engine. Results are from its point of view.")
    ],
    engine_b: Annotated[
        str, Argument(metavar="ENGINE_B", help="Its opponent, which may be the same program.")
    ],
    nodes: Annotated[int, Option(metavar="N", min=1, help="Nodes to search for each move.")],
    games: Annotated[int, Option(metavar="N", min=2, help="The number of games; with --sprt, the maximum.")],
    option_a: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Set a UCI option of A; may be repeated.")
    ] = None,
    option_b: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Set a UCI option of B; may be repeated.")
    ] = None,
    book: BookPath = None,
    sprt: Annotated[
        Bounds | None,
        Option(metavar="ELO0 ELO1", help="Run an SPRT: stop when ELO0 or ELO1 is accepted as A's Elo."),
    ] = None,
    as_json: AsJson = False,
    threads: GamesAtOnce = None,
    timeout: Timeout = None,
    seed: Seed = 0,
) -> None:
    """Play two engines against each other, and print the first one's Elo."""
    engine_options.require_python_chess("match")
    from ranvier.chess import elo
    from ranvier.chess.match import play_pairs
    from ranvier.chess.openings import Openings

    if games % 2:
        raise InputError(f"--games {games}: each opening is played from both sides, so give an even number")
    if sprt and not -elo.MOST_ELO <= sprt[0] < sprt[1] <= elo.MOST_ELO:
        raise InputError(f"--sprt: give ELO0 below ELO1, such as 0 5, and both within ±{elo.MOST_ELO:g}")
    players = [
        engine_options.make_player(f"engine {side} ({program})", program, options, timeout, nodes)
        for side, program, options in (("A", engine_a, option_a), ("B", engine_b, option_b))
    ]
    openings = Openings(seed, engine_options.read_book(book))
    pairs, results, meter = [0] * 5, Counter[int](), display.Meter("games", games)
    with engine_options.stopping_in_good_order() as is_stopped:
        played = play_pairs(players, openings, games // 2, threads or available_cores(), is_stopped)
        try:
            with closing(played):
                for pair in played:
                    pairs[sum(pair)] += 1
                    results.update(pair)
                    meter.show(results.total(), lambda: _describe_elo(_summarize(pairs, sprt)))
                    if sprt and _test(pairs, sprt)["accepted"]:
                        break
        finally:
            facts = _summarize(pairs, sprt)
            display.output(json.dumps(facts) + "\n" if as_json else _describe(facts, pairs, results))


def _summarize(pairs: list[int], sprt: Bounds | None) -> dict[str, Any]:
    from ranvier.chess import elo

    facts: dict[str, Any] = {"games": 2 * sum(pairs), "score": None, "elo": None, "elo_interval": None}
    if any(pairs):
        score = elo.mean_score(pairs)
        facts |= {"score": score, "elo": elo.to_elo(score), "elo_interval": elo.elo_interval(pairs)}
    return facts | ({"sprt": _test(pairs, sprt)} if sprt else {})


def _test(pairs: list[int], sprt: Bounds) -> dict[str, Any]:
    from ranvier.chess.elo import SPRT_BOUND, log_likelihood_ratio

    ratio = log_likelihood_ratio(pairs, *sprt)
    accepted = "H1" if ratio >= SPRT_BOUND else "H0" if ratio <= -SPRT_BOUND else None
    return {"llr": ratio, "bounds": [-SPRT_BOUND, SPRT_BOUND], "accepted": accepted}


def _describe_elo(facts: dict[str, Any]) -> str:
    ratio = f"  llr {facts['sprt']['llr']:+.2f}" if "sprt" in facts else ""
    return "elo {:+.0f} ({:+.0f} to {:+.0f})".format(facts["elo"], *facts["elo_interval"]) + ratio


def _describe(facts: dict[str, Any], pairs: list[int], results: Counter[int]) -> str:
    lines = {
        "games": f"{facts['games']:,}: A won {results[2]:,}, drew {results[1]:,} and lost {results[0]:,}"
    }
    if facts["games"]:
        lines["pairs"] = f"{', '.join(map(str, pairs))} gave A 0, 0.5, 1, 1.5 and 2 points"
        lines["score"], lines["elo"] = f"{facts['score']:.1%}", f"{facts['elo']:+.1f}"
        lines["elo_interval"] = "{:+.1f} to {:+.1f}, with 95% confidence".format(*facts["elo_interval"])
    if test := facts.get("sprt"):
        verdict = {"H0": "H0 (ELO0) is accepted", "H1": "H1 (ELO1) is accepted", None: "undecided"}
        lines["sprt"] = (
            f"{verdict[test['accepted']]}; llr {test['llr']:+.2f}, bounds ±{test['bounds'][1]:.2f}"
        )
    return "".join(f"{name:<16}{line}\n" for name, line in lines.items())
