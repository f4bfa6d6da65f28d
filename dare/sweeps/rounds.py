"""The rounds of a sweep: its grid of fits, and then those that a wanted precision asks for."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.rates.rate import fit_rate
from dare.sweeps.plan import Cell, Experiment
from dare.sweeps.store import Row


class Rounds:
    """Each round is decided by the rows of the rounds before it, and by no others.

    So a run that resumes repeats the decisions of one that was never stopped, and ends with the
    same table.

    Attributes:
        cells: The fits of all rounds so far.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.number = experiment, 0
        self.cells = set(experiment.cells())
        curves = itertools.product(experiment.problems, experiment.estimators)
        self._open = {
            curve: np.full(len(experiment.sizes), experiment.replicates) for curve in curves
        }

    @property
    def label(self) -> str:
        """What the progress bar counts."""
        return f"fits of round {self.number}" if self.experiment.precision else "fits"

    def next(self, rows: Mapping[Any, Row]) -> list[Cell]:
        """The fits of the next round, or none if the sweep is done."""
        self.number += 1
        if self.number == 1:
            return self.experiment.cells()
        added = []
        for curve, counts in list(self._open.items()):
            grown = self._grown(curve, counts, rows)
            if (grown == counts).all():
                del self._open[curve]
            else:
                added += self._between(curve, counts, grown)
                self._open[curve] = grown
        if len(self.cells) + len(added) > checks.MAX_FITS:
            return []
        self.cells.update(added)
        return added

    def _between(self, curve: tuple[str, str], first: np.ndarray, last: np.ndarray) -> list[Cell]:
        ranges = zip(self.experiment.sizes, map(range, first, last), strict=True)
        return [Cell(*curve, n, replicate) for n, replicates in ranges for replicate in replicates]

    def _grown(
        self, curve: tuple[str, str], counts: np.ndarray, rows: Mapping[Any, Row]
    ) -> np.ndarray:
        if self.experiment.precision is None:
            return counts
        table = pd.DataFrame([rows[cell] for cell in self._between(curve, 0 * counts, counts)])
        try:
            rate = fit_rate(table)
        except InputError:
            return counts
        if len(rate.sizes) < len(counts) or not rate.curve.is_replicated:
            # Nearly all fits fail at some size, or all give one risk. More would do the same.
            return counts
        costs = costs_of(self.experiment, curve, table)
        return self.experiment.precision.next_counts(rate, counts, costs)


def costs_of(experiment: Experiment, curve: tuple[str, str], rows: pd.DataFrame) -> np.ndarray:
    """The relative cost of one fit at each size. Timings would make the table differ between runs.

    For a network it is the arithmetic of the steps that the data chose, and else a guess from n.
    """
    if "steps" in rows:
        factors = rows.reindex(columns=["steps", "networks", "width", "width"])
        factors = factors.apply(pd.to_numeric, errors="coerce")
        work = factors.fillna({"networks": 1, "width": 1}).prod(axis=1, skipna=False)
        costs = work.groupby(rows["n"]).mean().to_numpy()
        if (costs > 0).all():
            return costs
    return np.array([experiment.task([Cell(*curve, n, 0)]).cost for n in experiment.sizes])
