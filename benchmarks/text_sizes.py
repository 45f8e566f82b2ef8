"""Generated text: many labels under a sampled and a full softmax, or a file and one ten times as long."""

import argparse
import logging
import time
from pathlib import Path

import numpy as np

from benchmarks.clicks import measured

_WORDS, _LABELS_A_TOPIC = 50_000, 100
_ROWS_AT_ONCE, _TEST_ROWS = 100_000, 5000


def write_lines(path: Path, rows: int, labels: int, noise: int, seed: int) -> None:
    """A line has four of its label's six words, three of its topic's thirty, and `noise` words of Zipf's law.

    Labels follow Zipf's law too, but a long file has each of them at least once.
    """
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    own, shared = fixed.integers(_WORDS, size=(labels, 6)), fixed.integers(_WORDS, size=(labels, 30))
    topics = fixed.integers(1 + labels // _LABELS_A_TOPIC, size=labels)
    vocabulary = np.array(
        ["".join(each) for each in fixed.choice(list("abdeiklmnoprstu"), (_WORDS, 6))], object
    )

    def draw(count: int, shape: int | tuple[int, int]) -> np.ndarray:
        return (10 * (1 + count / 10) ** random.random(shape) - 10).astype(int)

    chosen = draw(labels, rows)
    if rows > labels:
        chosen[random.choice(rows, labels, replace=False)] = np.arange(labels)
    with path.open("w", encoding="utf-8") as file:
        for part in np.split(chosen[:, np.newaxis], range(_ROWS_AT_ONCE, rows, _ROWS_AT_ONCE)):
            words = [
                own[part, random.integers(6, size=(len(part), 4))],
                shared[topics[part], random.integers(30, size=(len(part), 3))],
                draw(_WORDS, (len(part), noise)),
            ]
            texts = vocabulary[random.permuted(np.hstack(words), axis=1)].tolist()
            file.writelines(
                f"__label__{n} {' '.join(each)}\n" for n, each in zip(part[:, 0], texts, strict=True)
            )


def compare_softmaxes(folder: Path, labels: int, rows: int, epochs: int, threads: int) -> None:
    import fasttext

    import ranvier

    logging.getLogger("ranvier").setLevel(logging.ERROR)
    write_lines(training := folder / "labels.txt", rows, labels, noise=5, seed=1)
    write_lines(test := folder / "test.txt", _TEST_ROWS, labels, noise=5, seed=2)
    for name, changes in {"sampled": {}, "full": {"layers.1": {"type": "dense", "bias": False}}}.items():
        start = time.perf_counter()
        model = ranvier.train(None, training, changes={"epochs": epochs, **changes}, threads=threads)
        seconds, epoch = time.perf_counter() - start, np.median([each.seconds for each in model.history])
        precision = model.evaluate(test, top=1)["precision_at_1"]
        print(f"{name} softmax: {precision:.1%}, {epoch:.1f} s an epoch, {seconds:.0f} s in all", flush=True)
    for passes in (epochs, 25):
        settings = {"loss": "hs", "wordNgrams": 2, "dim": 64, "epoch": passes, "lr": 1, "thread": threads}
        start = time.perf_counter()
        peer = fasttext.train_supervised(str(training), **settings, verbose=0)
        seconds = time.perf_counter() - start
        print(f"fastText, hierarchical, {passes} epochs: {peer.test(str(test))[1]:.1%}, {seconds:.0f} s")


def compare_lengths(folder: Path, rows: int) -> None:
    paths = [folder / f"{count}.txt" for count in (rows, 10 * rows)]
    for path in paths:
        if not path.exists():
            measured(folder, "--write", path.stem, output=folder / "output", module="benchmarks.text_sizes")
    for path in paths:
        cost = measured("train", path, "--out", folder / "run", "--overwrite", output=folder / "output")
        print(f"{path.stat().st_size / 1e6:,.0f} MB: {cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the generated files")
    parser.add_argument("--lengths", action="store_true", help="compare two lengths of a file with 20 labels")
    parser.add_argument("--write", type=int, help="only write such a file of so many lines")
    parser.add_argument("--labels", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=250_000)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.write:  # in a process of its own, since a child's peak memory starts from its parent's
        write_lines(options.folder / f"{options.write}.txt", options.write, 20, noise=50, seed=1)
    elif options.lengths:
        compare_lengths(options.folder, options.rows)
    else:
        compare_softmaxes(options.folder, options.labels, options.rows, options.epochs, options.threads)


if __name__ == "__main__":
    main()
