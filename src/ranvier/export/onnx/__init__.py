"""A whole model as an ONNX graph: its preprocessing, its network, and what its outputs mean."""

from importlib.util import find_spec
from pathlib import Path

from ranvier.errors import InputError
from ranvier.export.checking import ExportReport
from ranvier.export.subject import Subject
from ranvier.files import replacing
from ranvier.recipe.table import Table


class Settings(Table, frozen=True, kw_only=True):
    """There are none."""


def write(path: Path, subject: Subject, settings: Settings) -> ExportReport:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("--format onnx needs onnx and onnxruntime; run `pip install onnx onnxruntime`")
    from ranvier.export.onnx.checking import compared
    from ranvier.export.onnx.network import graph_of

    content = graph_of(subject.model).serialised()
    with replacing(path) as temporary:
        temporary.write_bytes(content)
        del content
        return compared(temporary, subject)
