"""A whole model as an ONNX graph: its preprocessing, its network, and what its outputs mean."""

import re
from importlib.util import find_spec
from pathlib import Path

from ranvier.data.stored import DataFile
from ranvier.errors import InputError
from ranvier.export.checks import ExportReport
from ranvier.export.subject import Subject
from ranvier.recipe.section import Section

# A model's first two fields: the version of the format, and the name of the producer.
_START = re.compile(rb"\x08.\x12\x07ranvier", re.DOTALL)


class Settings(Section, frozen=True, kw_only=True):
    """This format has no settings."""


def write(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("the format onnx needs onnx and onnxruntime; run `pip install onnx onnxruntime`")
    from ranvier.export.onnx.checks import compare
    from ranvier.export.onnx.network import graph_of

    path.write_bytes(graph_of(subject.model).serialize())
    return compare(path, subject)


def is_export(file: DataFile, subject: Subject, settings: Settings) -> bool:
    return bool(_START.match(file.head(16)))
