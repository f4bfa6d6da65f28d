"""Reads the files that users bring: specs, and tables of risks."""

import io
import math
import unicodedata
from pathlib import Path

import charset_normalizer

from dare.core.checks import InputError

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""In order of preference. A file of numbers has too few letters for a guess: "β=1" passes for Korean."""


def read_text(path: Path) -> str:
    """A text file in the first encoding that can decode it, with any kind of line end."""
    matches = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=math.inf)
    if not matches:
        raise InputError(f"{path} is not text in a known encoding; save it as UTF-8")
    match = min(matches, key=lambda each: ENCODINGS.index(each.encoding))
    return unicodedata.normalize("NFC", io.StringIO(str(match), newline=None).read())


def normal(name: object) -> str:
    """A key or a header, whatever its letter case, padding and word separators."""
    return "_".join(str(name).casefold().replace("-", " ").replace("_", " ").split())
