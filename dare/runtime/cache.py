"""Keeps compiled code between commands, in a folder that stays small and sound."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import jax

MOST_BYTES = 2**29
"""Room for some hundreds of networks' programs, and a small part of a cluster's home quota."""


def keep_compiled_code() -> None:
    """Uses JAX's own cache folder if the user has set one, and then leaves its upkeep to them."""
    if not jax.config.jax_compilation_cache_dir:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dare"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        # Another command may be tidying too. No failure to tidy is worth stopping a run for.
        with contextlib.suppress(OSError, ImportError):
            _keep_the_latest(folder)
            _remove_damaged(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _keep_the_latest(folder: Path) -> None:
    """JAX can bound a cache itself, but then locks it at every read, which many clusters cannot."""
    entries = {path: path.stat() for path in folder.glob("*-cache")}
    last_used = {path: max(each.st_atime, each.st_mtime) for path, each in entries.items()}
    total = 0
    for path in sorted(entries, key=last_used.__getitem__, reverse=True):
        total += entries[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _remove_damaged(folder: Path) -> None:
    """A kill or a full disk leaves half an entry, which JAX warns of for ever and never replaces."""
    from jax._src.compilation_cache import decompress_executable

    stamp = folder / "checked"
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    stamp.touch()
    for path in folder.glob("*-cache"):
        if path.stat().st_mtime >= checked and not _unpacks(decompress_executable, path):
            path.unlink(missing_ok=True)


def _unpacks(decompress: Callable[[bytes], bytes], path: Path) -> bool:
    try:
        return bool(decompress(path.read_bytes()))
    except Exception:  # Each of the compressors that JAX may use has an error of its own.
        return False
