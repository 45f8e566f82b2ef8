"""Real sets of labelled text: those on which the defaults were chosen, and those that are reported.

They are found by their files' names, anywhere below one folder. docs/text.md says where they are from.
"""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

# The training rows and the test rows, with the columns `text` and `label`.
TextSet = tuple[pd.DataFrame, pd.DataFrame]


def _find(folder: Path, name: str) -> Path:
    return min(folder.rglob(name))


def _read_lines(path: Path, encoding: str = "latin-1") -> list[str]:
    return [line.strip() for line in path.read_text(encoding=encoding).split("\n") if line.strip()]


def _tabulate(pairs: Iterable[tuple[str, object]]) -> pd.DataFrame:
    return pd.DataFrame([(text, str(label)) for text, label in pairs], columns=["text", "label"])


def _split(pairs: Iterable[tuple[str, object]]) -> TextSet:
    """A fifth is for the test. A text that is repeated counts once, so that none lies on both sides."""
    table = _tabulate(pairs).drop_duplicates("text")
    table = table[table.groupby("label").label.transform("size") >= 10]
    training, test = train_test_split(table, test_size=0.2, random_state=0, stratify=table.label)
    return training, test


def _read_orange(folder: Path, name: str, text: str, label: str) -> list[tuple[str, object]]:
    quoting = csv.QUOTE_MINIMAL if "tweets" in name else csv.QUOTE_NONE
    table = pd.read_csv(_find(folder, f"{name}.tab"), sep="\t", skiprows=[1, 2], quoting=quoting)
    return list(table[[text, label]].dropna().itertuples(index=False, name=None))


def _read_given_split(folder: Path, name: str) -> TextSet:
    training, test = (
        _read_orange(folder, f"{name}-{side}", "Text", "Category") for side in ("train", "test")
    )
    return _tabulate(training), _tabulate(test)


def _read_films(folder: Path, source: str) -> TextSet:
    table = pd.read_csv(_find(folder, "combined_movie_reviews.csv"))
    return _split(table[table.source == source][["text", "label"]].itertuples(index=False, name=None))


def _read_a_file_a_label(folder: Path, *names: str, encoding: str = "latin-1") -> TextSet:
    lines = ((line, name) for name in names for line in _read_lines(_find(folder, name), encoding))
    return _split((re.sub("</?(Pros|Cons)>", "", line), name) for line, name in lines)


def _read_questions(folder: Path) -> TextSet:
    sides = (_read_lines(_find(folder, f"qc/{side}.txt")) for side in ("train", "test"))
    training, test = (
        _tabulate((line.split(" ", 1)[1], line.split(":")[0]) for line in each) for each in sides
    )
    return training, test


def _read_paragraphs(folder: Path, pattern: str, name_label: Callable[[Path], str], step: int) -> TextSet:
    """Every `step`th paragraph, without the Brown corpus's tags."""
    pairs = [
        (re.sub(r"/\S+", "", " ".join(paragraph.split())), name_label(path))
        for path in sorted(folder.rglob(pattern))
        for paragraph in re.split(r"\n\s*\n", path.read_text(encoding="latin-1"))
    ]
    return _split(pair for pair in pairs[::step] if len(pair[0]) > 40)


def _read_languages(folder: Path) -> TextSet:
    paths = sorted(folder.rglob("udhr2/[a-z]*.txt"))[::3]
    return _split((line[:60], path.stem) for path in paths for line in _read_lines(path, "utf-8"))


def _read_long_reviews(folder: Path) -> TextSet:
    paths = sorted(folder.rglob("movie_reviews/*/cv*.txt"))
    return _split((path.read_text(encoding="latin-1"), path.parent.name) for path in paths)


TUNING: dict[str, Callable[[Path], TextSet]] = {
    "Reuters R52": lambda folder: _read_given_split(folder, "reuters-r52"),
    "subjectivity": lambda folder: _read_a_file_a_label(folder, "plot.tok.gt9.5000", "quote.tok.gt9.5000"),
    "pros and cons": lambda folder: _read_a_file_a_label(folder, "IntegratedPros.txt", "IntegratedCons.txt"),
    "first names": lambda folder: _read_a_file_a_label(folder, "female.txt", "male.txt"),
    "Brown genres": lambda folder: _read_paragraphs(
        folder, "brown/c[a-r][0-9]*", lambda path: path.name[1], 2
    ),
    "Gutenberg": lambda folder: _read_paragraphs(folder, "gutenberg/*.txt", lambda path: path.stem, 6),
    "languages": _read_languages,
    "long reviews": _read_long_reviews,
}
REPORTED: dict[str, Callable[[Path], TextSet]] = {
    "20 Newsgroups": lambda folder: _read_given_split(folder, "20newsgroups"),
    "IMDb": lambda folder: _read_films(folder, "imdb"),
    "Rotten Tomatoes": lambda folder: _read_films(folder, "rotten_tomatoes"),
    "tweets": lambda folder: _split(_read_orange(folder, "election-tweets-2016", "Content", "Author")),
    "TREC questions": _read_questions,
    "Chinese reviews": lambda folder: _read_a_file_a_label(folder, "pos.txt", "neg.txt", encoding="utf-8"),
}
