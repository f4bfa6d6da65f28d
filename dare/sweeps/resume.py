"""Opens a run's folder for writing, once it is sure to hold the same experiment."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dare.core.checks import InputError
from dare.sweeps import recheck, store
from dare.sweeps.plan import Cell, Experiment
from dare.sweeps.recheck import Hashes
from dare.sweeps.rows import current, read_run
from dare.sweeps.settings import merge
from dare.sweeps.store import Machine, Row, Settings

CHANGED_BY_RUNNING = "problem", "metrics", "estimator", "files"
"""The parts that fits may change themselves, through a counter, a cache or a log."""


class Stored(NamedTuple):
    """The experiment under the names that a folder knows, and what the folder holds."""

    experiment: Experiment
    rows: dict[Cell, Row]
    machines: list[Machine]
    settings: Settings

    def standing(self, *, retry_failed: bool) -> dict[Cell, Row]:
        """The rows that will not be computed again."""
        return {
            cell: row
            for cell, row in self.rows.items()
            if row["status"] == "ok" or not retry_failed
        }


def look_into(folder: Path | None, experiment: Experiment) -> Stored:
    """Reads a folder, if there is one, and refuses an experiment with other settings."""
    if folder is None or not (folder / "run.json").exists():
        return Stored(experiment, {}, [], {})
    machines, rows, settings = read_run(folder)
    stored = {Cell(*cell): row for cell, row in current(rows).items()}
    if experiment.precision:
        # The replicates that are there already cost nothing, so the rounds start from them.
        replicates = max(experiment.replicates, settings["replicates"])
        experiment = dataclasses.replace(experiment, replicates=replicates)
    return Stored(merge(settings, experiment, folder)[1], stored, machines, settings)


@contextlib.contextmanager
def opened(
    folder: Path, experiment: Experiment, *, retry_failed: bool, progress: bool | None
) -> Iterator[Stored]:
    """Checks the stored rows against today's code, and then holds the folder as a writer."""
    stored = look_into(folder, experiment)
    experiment = stored.experiment
    hashes = recheck.hashes_of(experiment)
    if rows := stored.standing(retry_failed=retry_failed):
        _refuse_beside_other_code(folder, stored.settings, hashes)
        changed = recheck.changes(hashes, stored.settings)
        if found := recheck.conflicts(experiment, rows, stored.machines, changed, progress):
            raise recheck.refusal(folder, found)

    with contextlib.ExitStack() as stack:

        def join(settings: Settings | None) -> Settings:
            _refuse_beside_other_code(folder, settings or {}, hashes)
            merged = merge(settings, experiment, folder)[0]
            stack.enter_context(store.as_writer(folder))
            return _with_hashes(merged, hashes, hashes)

        store.update_settings(folder, join)
        try:
            yield stored
        finally:
            # The same code must resume from the state that these fits left, too.
            if (after := recheck.hashes_of(experiment)) != hashes:
                store.update_settings(folder, lambda old: _with_hashes(old or {}, hashes, after))


def _refuse_beside_other_code(folder: Path, settings: Settings, hashes: Hashes) -> None:
    """Rows that another process has yet to write cannot be checked."""
    known = settings.get("hashes", {})
    for (problem, estimator), parts in recheck.changes(hashes, settings).items():
        begun = estimator in known.get(problem, {})
        if begun and parts - {"files"} and store.has_writers(folder):
            raise InputError(
                f"another process is writing to {folder}, with other code for {estimator} on "
                f"{problem}; wait until it has ended, or give another folder"
            )


def _with_hashes(settings: Settings, before: Hashes, after: Hashes) -> Settings:
    """The settings with, for each part of a curve, the hashes that are known to give its rows.

    New code replaces the old, which may differ from it on the rows that are still to come.
    """
    known = {problem: dict(curves) for problem, curves in settings.get("hashes", {}).items()}
    for (problem, estimator), parts in before.items():
        old, new = known.setdefault(problem, {}).get(estimator, {}), {}
        for part, value in parts.items():
            values = old[part] if value in old.get(part, ()) else [value]
            later = after[problem, estimator][part] if part in CHANGED_BY_RUNNING else value
            new[part] = list(dict.fromkeys([*values, later]))
        known[problem][estimator] = new
    return settings | {"hashes": known}
