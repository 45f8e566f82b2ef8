"""Cells of a target that hold several labels."""

import ast
import re

from ranvier.readers.spellings import Cell, spell_cell

_LIST = re.compile(r"\s*\[(.*)\]\s*", re.DOTALL)
_ARRAY = re.compile(r"\s*\[[-+\d.e\s]*\]\s*")  # NumPy writes no commas
# As Python, NumPy and JSON write the items of a list, and as people type them.
_ITEM = re.compile(r"""('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|([^\s,][^,]*)""")


def split_labels(cell: Cell, separator: str | None) -> list[str]:
    """The items of a list in brackets, or else the parts between separators."""
    text = spell_cell(cell)
    if _ARRAY.fullmatch(text):
        return text.strip()[1:-1].split()
    if listed := _LIST.fullmatch(text):
        labels = [_unquote(quoted) if quoted else bare for quoted, bare in _ITEM.findall(listed[1])]
    else:
        labels = text.split(separator) if separator else [text]
    return [label.strip() for label in labels if label.strip()]


def are_labels(items: list[str]) -> bool:
    """A list with fractions or repeats, or with just a 0 and a 1, is a vector of numbers."""
    is_varied = len(set(items)) == len(items) and set(items) != {"0", "1"}
    return is_varied and not any(re.fullmatch(r"[-+]?\d*\.\d+.*", each) for each in items)


def _unquote(quoted: str) -> str:
    """`_ITEM` admits one string literal alone. JSON writes some letters as two halves, which are joined."""
    if "\\" not in quoted:
        return quoted[1:-1]
    try:
        return str(ast.literal_eval(quoted).encode("utf-16", "surrogatepass").decode("utf-16"))
    except (SyntaxError, ValueError):
        return quoted[1:-1]
