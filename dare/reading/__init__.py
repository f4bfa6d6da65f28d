"""Reads the files that users bring: specs, and tables of risks."""

import gzip
import io
import math
import unicodedata
import zlib
from pathlib import Path

import charset_normalizer

from dare.core.checks import InputError

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""In order of preference. A file of numbers has too few letters for a guess: "β=1" passes for Korean."""
MAX_BYTES = 2**29
"""As text in memory, a table takes some twenty times the size of its file."""


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {MAX_BYTES // 2**20} MB; keep only the risks"
        )


def read_text(path: Path) -> str:
    """A text file, gzipped or not, in the first encoding that can decode it."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None
    check_size(path, len(content))
    matches = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda each: ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in a known encoding; save it as UTF-8")
    return unicodedata.normalize("NFC", io.StringIO(str(match), newline=None).read())


def normal(name: object) -> str:
    """A key or a header, whatever its letter case, padding and word separators."""
    return "_".join(str(name).casefold().replace("-", " ").replace("_", " ").split())
