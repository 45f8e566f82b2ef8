"""From arrays and files to checked, shuffled samples."""

from ranvier.data.adapting import TargetCheck, adapted
from ranvier.data.opening import Data, Format, format_name, open_inputs, open_source, paths_in
from ranvier.data.reading import TargetSummary, cached, read_in_order, target_summary
from ranvier.data.skipping import thinned
from ranvier.data.source import Kind, Layout, Source
from ranvier.data.splitting import split
from ranvier.data.stream import Cursor, Stream

__all__ = [
    "Cursor",
    "Data",
    "Format",
    "Kind",
    "Layout",
    "Source",
    "Stream",
    "TargetCheck",
    "TargetSummary",
    "adapted",
    "cached",
    "format_name",
    "open_inputs",
    "open_source",
    "paths_in",
    "read_in_order",
    "split",
    "target_summary",
    "thinned",
]
