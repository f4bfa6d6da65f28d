"""Reads the files that users bring: specs, and tables of risks."""

import unicodedata
from pathlib import Path

from dare.core.checks import InputError


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def normal(name: object) -> str:
    """A key or a header, whatever its letter case, padding and word separators."""
    return "_".join(str(name).casefold().replace("-", " ").replace("_", " ").split())
