"""A run's folder. It needs neither JAX nor the code of the estimators.

    run.json         the format version and the resolved experiment
    journal/*.jsonl  a file per writer: a line about the machine, then a line per finished task
    risks.csv        the journal as one table

A journal is only appended to, and a line counts once its newline is written. The other files
are replaced atomically. So a kill or a full disk at any moment leaves a readable run.
"""

import contextlib
import errno
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dare.core.checks import InputError

FORMAT = 1
Row = dict[str, Any]
Settings = dict[str, Any]
Machine = dict[str, Any]
NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
"""How Lustre, NFS and others answer when they are mounted without locks."""


@contextlib.contextmanager
def _locked(path: Path, timeout: float = -1) -> Iterator[bool]:
    """Holds a lock, and says whether the file system has any. One writer needs none."""
    with contextlib.ExitStack() as stack:
        try:
            # The library's substitute, a marker file, can outlive a killed job and block the next.
            stack.enter_context(FileLock(path, timeout=timeout, fallback_to_soft=False))
            is_held = True
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            is_held = False
        yield is_held


def lock(folder: Path) -> AbstractContextManager[bool]:
    """Held while `run.json` or a file that is derived from the journal is replaced."""
    return _locked(folder / ".lock")


def require_locks(folder: Path) -> None:
    """Refuses a folder that several writers could not share."""
    with lock(folder) as is_held:
        if not is_held:
            raise InputError(
                f"shards need file locks, and the file system of {folder} has none; give a folder "
                "on another one, or run without shards, on Dask if need be"
            )


@contextlib.contextmanager
def as_writer(folder: Path) -> Iterator[None]:
    """Shows other processes that this one may add rows. A kill releases the lock too."""
    path = folder / f".writer-{uuid.uuid4().hex}"
    try:
        with _locked(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def has_writers(folder: Path) -> bool:
    """Whether a living process holds the folder `as_writer`."""
    try:
        for path in folder.glob(".writer-*"):
            with _locked(path, timeout=0):
                pass
    except Timeout:
        return True
    return False


def replace(path: Path, content: str | bytes) -> None:
    """Writes a file so that readers see the old one or the new one, whole."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_settings(folder: Path) -> Settings:
    """The contents of `run.json`."""
    try:
        settings = json.loads((folder / "run.json").read_bytes())
        version = settings["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} is not a run: it has no run.json") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / 'run.json'} is damaged, or was not written by dare") from None
    if version != FORMAT:
        raise InputError(
            f"{folder} has format {version}, but this dare reads {FORMAT}; upgrade dare"
        )
    return settings


def update_settings(folder: Path, update: Callable[[Settings | None], Settings]) -> Settings:
    """Creates a run, or changes its settings, while no other writer can."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a folder for the run")
    folder.mkdir(parents=True, exist_ok=True)
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    if names and not (folder / "run.json").exists():
        raise InputError(f"{folder} holds other files and no run; give a new or an empty folder")
    with lock(folder):
        stored = read_settings(folder) if (folder / "run.json").exists() else None
        settings = {"format": FORMAT, **update(stored)}
        if settings != stored:
            replace(folder / "run.json", json.dumps(settings, indent=1) + "\n")
    return settings


def read_journal(folder: Path) -> tuple[list[Machine], list[Row]]:
    """The machine of every writer, and every row, oldest first. Two writers may repeat a row."""
    machines, rows = [], []
    for path in sorted(folder.glob("journal/*.jsonl")):
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
            try:
                entry = json.loads(line) if line.strip() else []
            except ValueError:
                entry = None
            if isinstance(entry, dict) and entry.keys() >= {"device", "versions"}:
                machines.append(entry)
            elif isinstance(entry, list) and all(map(_is_row, entry)):
                rows += entry
            else:
                raise InputError(f"line {number} of {path} is damaged; delete that line to go on")
    return machines, rows


def _is_row(entry: Any) -> bool:
    required = {"problem", "estimator", "n", "replicate", "risk", "status", "reason"}
    return isinstance(entry, dict) and entry.keys() >= required


@contextlib.contextmanager
def journal(folder: Path, machine: Machine) -> Iterator[Callable[[list[Row]], None]]:
    """A new journal, and the function that adds a task's rows to it."""
    (folder / "journal").mkdir(exist_ok=True)
    path = folder / "journal" / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
    with path.open("x", encoding="utf-8", newline="\n") as file:

        def append(entry: Any) -> None:
            file.write(json.dumps(entry) + "\n")
            file.flush()
            os.fsync(file.fileno())

        append(machine)
        yield append
