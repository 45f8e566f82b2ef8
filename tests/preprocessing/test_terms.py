"""A text's terms and their TF-IDF values, against plain Python that states the rules."""

import math
import re
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from ranvier.data.preprocessor import TermsColumn
from ranvier.data.rows import to_dense, to_sparse
from ranvier.preprocessing.columns import text_statistics, texts
from ranvier.preprocessing.columns.texts import fit_vocabulary, read_terms, weigh_terms

LETTERS, MARKS, UNSPACED, SYMBOLS = "aAbZ7ह𐐀", "\u0301\u093f", "中文ก", "!🙂_."
WORD = re.compile(
    f"[{LETTERS}e][{LETTERS}e{MARKS}]*(?:'[{LETTERS}e][{LETTERS}e{MARKS}]*)*|[{UNSPACED}][{MARKS}]*|[{SYMBOLS}]"
)
TEXTS = st.lists(
    st.text(LETTERS + MARKS + UNSPACED + SYMBOLS + "é''   \n", max_size=40), min_size=1, max_size=4
)


def list_plainly(text, ngrams, letter_ngrams):
    words = WORD.findall(unicodedata.normalize("NFKD", text))
    terms, folded = Counter([()]), [word.casefold() for word in words]
    for at, (word, plain) in enumerate(zip(words, folded, strict=True)):
        terms.update({(word,), (plain,)})
        is_unspaced = at >= ngrams > 1 and all(each[0] in UNSPACED for each in words[at - ngrams : at + 1])
        terms.update(tuple(folded[at - n : at + 1]) for n in range(1, min(ngrams + is_unspaced, at + 1)))
        if word[0] not in UNSPACED + SYMBOLS:
            padded, sizes = f" {plain} ", range(3, letter_ngrams + 1)
            terms.update(padded[start : start + n] for n in sizes for start in range(len(padded) - n + 1))
    return terms


def split(column, cells):
    counts, terms = read_terms(cells, column, ())
    return [
        {term >> 4: term & 15 for term in each.tolist()} for each in np.split(terms, np.cumsum(counts)[:-1])
    ]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(TEXTS, st.integers(1, 3), st.sampled_from([0, 3, 5]))
def test_texts_have_the_terms_and_share_those_that_the_rules_give(cells, ngrams, letter_ngrams):
    column = TermsColumn(name="", ngrams=ngrams, letter_ngrams=letter_ngrams, missing=())
    found, expected = (
        split(column, pa.array(cells)),
        [list_plainly(each, ngrams, letter_ngrams) for each in cells],
    )
    assert found == split(column, cells)
    for own, plain in zip(found, expected, strict=True):
        assert sorted(own.values()) == sorted(min(count, 15) for count in plain.values())
        assert len(own.keys() & found[0].keys()) == len(plain.keys() & expected[0].keys())


def test_the_keys_that_saved_models_depend_on():
    (terms,) = split(TermsColumn(name="", ngrams=2, letter_ngrams=3), ["Hi 中文中!"])
    assert (len(terms), sum(terms)) == (13, -294265905)


def test_spellings_of_one_text_and_of_none_are_alike():
    column = TermsColumn(name="", ngrams=2)
    composed, *others = split(
        column, pa.array(["l'été 1", "l\u2019e\u0301te\u0301  \uff11\r", " l'été\u00a01"])
    )
    empty, *missing = split(column, pa.array(["", None, " N/A ", "nan"]))
    assert others == [composed] * 2 and missing == [empty] * 3 == split(column, [math.nan, None, "NULL"])


def test_pieces_on_threads_give_the_terms_of_the_whole(monkeypatch):
    column, cells = (
        TermsColumn(name="", ngrams=2),
        pa.array([f"w{n % 7} " * (n % 40) for n in range(300)])[3:],
    )
    whole = split(column, cells)
    monkeypatch.setattr(texts, "_BYTES_AT_ONCE", 50)
    assert split(column, cells) == whole


def test_values_are_tf_idf_of_length_one():
    column = TermsColumn(name="", ngrams=1)
    training = read_terms(["a b", "a c", "a b b", "d"], column, ())[1]
    column = fit_vocabulary(column, [training], rows=4, most=3)
    rarity = np.rint(6 * (1 + np.log(5 / (1 + np.array([4, 3, 2])))) ** 1.25)
    expected = rarity * [[1, 1, 1 + np.log(3)], [1, 0, 0]]
    found = to_dense(weigh_terms(column, *read_terms(["b a b x b", "c"], column, ())))
    assert_allclose(found, expected / np.linalg.norm(expected, axis=1, keepdims=True), rtol=1e-5)


def test_counting_in_bounded_memory_keeps_the_common_terms(monkeypatch):
    random = np.random.default_rng(0)
    blocks = [np.int32(np.append(random.integers(2**26, size=300), range(20)) << 4) for _ in range(30)]
    monkeypatch.setattr(texts, "_MOST_COUNTED", 400)
    keys, counts = texts._count_keys(blocks)
    assert len(keys) <= 400
    assert_array_equal([keys[:20], counts[:20]], [range(20), [30] * 20])


@pytest.mark.parametrize("width", [1, 3])
def test_a_texts_statistics_are_ridge_regressions_without_each_fold(monkeypatch, width):
    monkeypatch.setattr(text_statistics, "_PASSES", 60)
    random = np.random.default_rng(0)
    dense = np.float32(random.random((50, 21)) * (random.random((50, 21)) < 0.3) + np.eye(21)[0])
    dense /= np.linalg.norm(dense, axis=1, keepdims=True)
    targets, folds = random.normal(size=(50, width)), random.integers(3, size=50)
    weights = text_statistics.fit_regressions(
        to_sparse(dense), targets, shares := 0.5 + random.random(50), folds, 3
    )
    summary = text_statistics.summarize_terms(to_sparse(dense), 2, weights, folds)
    assert_array_equal(summary[:, :2], dense[:, :2])
    for fold in range(4):
        ridge = Ridge(fit_intercept=False).fit(
            dense[folds != fold], targets[folds != fold], shares[folds != fold]
        )
        assert_allclose(weights[:, fold], ridge.coef_.reshape(width, -1).T, atol=1e-4)
        assert_allclose(summary[folds == fold, 2:], dense[folds == fold] @ weights[:, fold], atol=1e-5)
