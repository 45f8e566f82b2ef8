"""Identifies a file by its first bytes, so that an unsupported format is not reported as corrupt."""

import re

_STARTS = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\(\xb5/\xfd|[\x50-\x5f]\*M\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
COMPRESSIONS = tuple(_STARTS)
_AS_A_TABLE = "save its table as CSV or Parquet"
_TEXT = rb"(\xef\xbb\xbf)?\s*"
_TAR = rb"(?s:.{257})ustar[\0 ]"
# What it is, its first bytes, and what to do about it.
_FOREIGN = [
    ("an old Excel workbook, or one with a password", rb"\xd0\xcf\x11\xe0", "save it as xlsx or CSV"),
    ("an OpenDocument file", rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis", "save it as xlsx or CSV"),
    ("an SQLite database", rb"SQLite format 3\0", _AS_A_TABLE),
    ("a DuckDB database", rb".{8}DUCK.\0", _AS_A_TABLE),
    ("a pickle, which is never loaded", rb"\x80([\x04\x05]\x95|[\x02\x03][c\]}(])", _AS_A_TABLE),
    ("an ORC file", rb"ORC[\0-\x1f]", _AS_A_TABLE),
    ("an Avro file", rb"Obj\x01", _AS_A_TABLE),
    ("an R data file", rb"(RD[XA][23]\n)?X\n\0\0\0", _AS_A_TABLE),
    ("a Stata file", rb"<stata_dta>", _AS_A_TABLE),
    ("an SPSS file", rb"\$FL[23]@", _AS_A_TABLE),
    ("a SAS file", rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}", _AS_A_TABLE),
    ("a MATLAB file", rb"MATLAB 5", "save its arrays with numpy.savez"),
    ("a Matrix Market file", rb"%%MatrixMarket", "save the matrix with scipy.sparse.save_npz"),
    ("an ARFF file", _TEXT + rb"(%[^\n]*\n\s*)*+(?i:@relation)\s", _AS_A_TABLE),
    ("XML or HTML", _TEXT + rb"(?i:<\?xml|<!doctype|<html|<table)", _AS_A_TABLE),
    ("JSON", _TEXT + rb'(\[\s*[\[{]|\{\s*\n\s*")', "save it as JSON lines, with one object on each line"),
    ("in Vowpal Wabbit's format", _TEXT + rb"(-?[\d.]+ ([^\s|]+ ){0,2}\|\w* [^\n]*\n){2}", _AS_A_TABLE),
    ("PGN", _TEXT + rb'\[(Event|Site|FEN|White|Date) "', "only a network for chess positions reads it"),
    ("a PDF document", rb"%PDF-", _AS_A_TABLE),
    ("a picture", rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a", "save the pixels with numpy.save"),
    ("a model, or other tensors", rb'.{4}\0{4}\{"', "give a data file"),
    ("an empty zip archive, which holds no arrays", rb"PK\x05\x06", "give a data file"),
    ("a tar archive", _TAR, "only chess positions are read from tar archives, so unpack any other data"),
    ("a 7z, RAR or LZ4 archive", rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18", "unpack it"),
    ("a Git LFS pointer", rb"version https://git-lfs", "fetch the data with `git lfs pull`"),
]


def name_compression(head: bytes) -> str | None:
    return next((name for name, start in _STARTS.items() if re.match(start, head)), None)


def is_tar(head: bytes) -> bool:
    return bool(re.match(_TAR, head))


def explain_foreign(head: bytes) -> str | None:
    """Words to follow a file's name, if it is in a known format that Ranvier does not read."""
    found = (f"is {what}; {remedy}" for what, start, remedy in _FOREIGN if re.match(start, head, re.DOTALL))
    return next(found, None)
