"""Reads the files that users bring: specs, and tables of risks."""

import io
import unicodedata
from pathlib import Path

import charset_normalizer

from dare.core.checks import InputError


def read_text(path: Path) -> str:
    """A text file in any common encoding, with any kind of line end."""
    match = charset_normalizer.from_path(path).best()
    if match is None:
        raise InputError(f"{path} is not text; save it as UTF-8")
    return unicodedata.normalize("NFC", io.StringIO(str(match), newline=None).read())


def normal(name: object) -> str:
    """A key or a header, whatever its letter case, padding and word separators."""
    return "_".join(str(name).casefold().replace("-", " ").replace("_", " ").split())
