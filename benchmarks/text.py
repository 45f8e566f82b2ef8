"""The defaults beside fastText and a linear SVM, from lists of raw texts to the test texts' classes."""

import argparse
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.text_sets import REPORTED, TUNING

# From texts, their labels, a number of threads and a scratch file, to a function that predicts.
Predict = Callable[[list[str]], list[str]]
Contender = Callable[[list[str], list[str], int, Path], Predict]

_CHINESE = re.compile("[\u4e00-\u9fff]")
_APART = re.compile(r"[^\w\s']|[\u4e00-\u9fff]")


def train_ranvier(texts: list[str], labels: list[str], threads: int, scratch: Path) -> Predict:
    import ranvier

    model = ranvier.train(None, texts, labels, threads=threads)
    model.save(scratch)
    return lambda texts: model.predict(texts).tolist()


def train_fasttext(texts: list[str], labels: list[str], threads: int, scratch: Path) -> Predict:
    """As its manual advises, text is in lower case, with spaces around punctuation and Chinese letters."""
    import fasttext

    def clean(text: str) -> str:
        return _APART.sub(r" \g<0> ", text.lower().replace("\n", " "))

    order = np.random.default_rng(0).permutation(len(texts))  # it does not shuffle
    scratch.write_text(
        "".join(f"__label__{labels[at]} {clean(texts[at])}\n" for at in order), encoding="utf-8"
    )
    settings = {"wordNgrams": 2, "dim": 20, "epoch": 25, "lr": 1, "thread": threads, "verbose": 0}
    model = fasttext.train_supervised(str(scratch), **settings)
    return lambda texts: [
        each[0].removeprefix("__label__") for each in model.predict(list(map(clean, texts)))[0]
    ]


def train_svm(texts: list[str], labels: list[str], threads: int, scratch: Path) -> Predict:
    """On sublinear TF-IDF of words and their pairs, or for Chinese of characters and their pairs."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    analyzer = "char" if _CHINESE.search("".join(texts[:10])) else "word"
    features = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), analyzer=analyzer)
    model = make_pipeline(features, LinearSVC()).fit(texts, labels)
    return lambda texts: model.predict(texts).tolist()


CONTENDERS: dict[str, Contender] = {"Ranvier": train_ranvier, "fastText": train_fasttext, "SVM": train_svm}


def measure(contender: str, sides: list[list[list[str]]], threads: int) -> list[float]:
    """The accuracy in per cent, the seconds in all and of prediction, and the scratch file's megabytes."""
    (texts, labels), (test, truths) = sides
    with tempfile.TemporaryDirectory() as folder:
        scratch, start = Path(folder, "scratch"), time.perf_counter()
        predict = CONTENDERS[contender](texts, labels, threads, scratch)
        trained = time.perf_counter()
        predicted, end = predict(test), time.perf_counter()
        size = scratch.stat().st_size / 1e6 if scratch.exists() else 0
    return [100 * np.mean(np.array(predicted, str) == truths), end - start, end - trained, size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="below which the sets' files lie")
    parser.add_argument("--tuning", action="store_true", help="the sets on which the defaults were chosen")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    logging.getLogger("ranvier").setLevel(logging.ERROR)
    for contender in CONTENDERS:  # imports and compilation happen once in a process, so they are not timed
        measure(
            contender,
            [[[f"text é{n} of {n % 2}" for n in range(400)], ["a", "b"] * 200]] * 2,
            options.threads,
        )
    print(
        f"| Set | Texts | {' | '.join(CONTENDERS)} | Model, MB |\n|---|--:|{'--:|' * (len(CONTENDERS) + 1)}"
    )
    found = []
    for name, read in (TUNING if options.tuning else REPORTED).items():
        sides = [[each.text.tolist(), each.label.tolist()] for each in read(options.folder)]
        found.append([measure(contender, sides, options.threads) for contender in CONTENDERS])
        cells = " | ".join(f"{accuracy:.1f}% in {seconds:.1f} s" for accuracy, seconds, *_ in found[-1])
        print(f"| {name} | {len(sides[0][0]):,} | {cells} | {found[-1][0][3]:.1f} |", flush=True)
    accuracies, seconds, predicting, _ = np.array(found).T
    cells = " | ".join(
        f"{each.mean():.1f}% in {total:.1f} s" for each, total in zip(accuracies, seconds.sum(1), strict=True)
    )
    print(f"| Mean accuracy, total time | | {cells} | |")
    print(f"| Of that, prediction | | {' | '.join(f'{each:.2f} s' for each in predicting.sum(axis=1))} | |")
    print(f"\nThe better peer of each set has {accuracies[1:].max(axis=0).mean():.1f}% on average.")
    print(f"The faster peer of each set takes {seconds[1:].min(axis=0).sum():.1f} s in all.")


if __name__ == "__main__":
    main()
