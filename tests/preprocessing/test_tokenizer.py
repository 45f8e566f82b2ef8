"""The compiled tokeniser against regular expressions that state its rules."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from ranvier.preprocessing.tokenizer import CORPUS_TOKENIZER, FORMAT_1_TOKENIZER

LETTERS, MARKS, SYMBOLS = "aZ7é²ह中", "\u0301\u093f", "!?🙂©"
TEXTS = st.text(LETTERS + MARKS + SYMBOLS + "_'' \n-+.", max_size=30)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TEXTS)
def test_words_of_a_cell(text):
    run = f"[{LETTERS}{MARKS}]+"
    assert FORMAT_1_TOKENIZER.find(text).list_words() == re.findall(f"{run}(?:'{run})*|[{SYMBOLS}]", text)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TEXTS)
def test_words_of_a_corpus(text):
    run = rf"\w[\w{MARKS}]*"
    assert CORPUS_TOKENIZER.find(text).list_words() == re.findall(f"{run}(?:'{run})*", text)
