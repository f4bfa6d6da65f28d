"""A table of risks with its settings, from a sweep or from a stored run."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from dare.core import checks
from dare.core.checks import InputError
from dare.core.statuses import MEASURED
from dare.rates.rate import Comparison, Rate, compare_rates, fit_rate
from dare.rates.risks import Window
from dare.report.methods import methods_paragraph
from dare.report.tables import Summary
from dare.sweeps.rows import read_run, table_of
from dare.sweeps.store import Machine, Settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from dare.sweeps.diagnosis import Diagnosis
    from dare.sweeps.plan import Experiment
    from dare.sweeps.replay import Replay


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The fits of an experiment. A curve is one estimator on one problem.

    Attributes:
        table: A row per fit: `estimator`, `n`, `replicate`, `risk`, `status`, and diagnostics.
        settings: The resolved experiment.
        machines: The device and the package versions of each process that added fits.
        folder: Where the run is stored, if it is.
        beyond: How many more fits the folder holds, which this experiment did not ask for.
    """

    table: pd.DataFrame
    settings: Settings
    machines: list[Machine]
    folder: Path | None = None
    experiment: "Experiment | None" = None
    beyond: int = 0

    @functools.cached_property
    def curves(self) -> dict[str, tuple[str, str]]:
        """The problem and the estimator of each curve, by its name."""
        problems, estimators = self.settings["problems"], self.settings["estimators"]
        present = set(zip(self.table["problem"], self.table["estimator"], strict=True))
        return {
            estimator if len(problems) == 1 else f"{estimator} on {problem}": (problem, estimator)
            for problem in problems
            for estimator in estimators
            if (problem, estimator) in present
        }

    @property
    def missing(self) -> int:
        """How many fits of the experiment have not been run."""
        parts = (len(self.settings[part]) for part in ("problems", "estimators", "sizes"))
        return math.prod(parts) * self.settings["replicates"] - len(self.table)

    def locate(self, name: str | None) -> tuple[str, str]:
        """The problem and the estimator of a curve. With one curve, the name is optional."""
        curves = self.curves
        if name is None and len(curves) != 1:
            raise InputError(f"there are {len(curves)} curves; name one of: {', '.join(curves)}")
        name = next(iter(curves)) if name is None else name
        checks.one_of("curve", name, curves)
        return curves[name]

    def rows(self, name: str | None = None) -> pd.DataFrame:
        """The part of the table that belongs to one curve."""
        problem, estimator = self.locate(name)
        return self.table[
            (self.table["problem"] == problem) & (self.table["estimator"] == estimator)
        ]

    def rate(self, name: str | None = None, **options: Any) -> Rate:
        """The rate of one curve. The options are `fit_rate`'s: `window`, `margin` and `column`."""
        problem = self.settings["problems"][self.locate(name)[0]]
        rows = self.rows(name)
        rate = fit_rate(rows, **{"theory": problem["theory"], **options})
        low, high = options.get("window") or (None, None)
        sizes = [n for n in self.settings["sizes"] if (low or 0) <= n <= (high or math.inf)]
        missing = len(sizes) * self.settings["replicates"] - int(rows["n"].isin(sizes).sum())
        return dataclasses.replace(rate, ambient_theory=problem["ambient_theory"], missing=missing)

    def summary(self, **options: Any) -> "Summary":
        """The rates of all curves, to print or to export."""
        return Summary.of(
            {name: functools.partial(self.rate, name, **options) for name in self.curves}
        )

    def compare(self, first: str, second: str, *, window: Window | None = None) -> Comparison:
        """The first curve's slope minus the second's, with a paired interval."""
        return compare_rates(self.rows(first), self.rows(second), window=window)

    def worst_case(self) -> pd.DataFrame:
        """The largest mean risk over the problems, with a row per n and a column per estimator.

        It is NaN wherever a fit failed or a problem has not been run.
        """
        risks = self.table["risk"].where(self.table["status"].isin(MEASURED))
        groups = risks.groupby([self.table[name] for name in ("n", "estimator", "problem")])
        means = groups.mean().where(groups.count() == groups.size()).unstack("problem")
        means = means.reindex(columns=list(self.settings["problems"]))
        return means.max(axis=1, skipna=False).unstack("estimator")

    def plot(
        self, ax: "Axes | None" = None, *, names: Sequence[str] = (), **options: Any
    ) -> "Axes":
        """Draws the curves, or those in `names`, on a given or a new Axes, and returns it."""
        from dare.report.plots import plot_rates

        if names:
            rates = {name: self.rate(name, **options) for name in names}
        else:
            rates = self.summary(**options).rates
        return plot_rates(rates, ax, ylabel=options.get("column", "risk"))

    def methods(self) -> str:
        """A paragraph for a paper that says how the numbers were made."""
        return methods_paragraph(self.settings, self.machines, self.table, self.missing)

    def replay(self, name: str | None = None, *, n: int, replicate: int = 0) -> "Replay":
        """Runs one fit again, alone, and returns its data, its model and its training curve."""
        from dare.sweeps.replay import replay_row

        rows = self.rows(name)
        stored = rows[(rows["n"] == n) & (rows["replicate"] == replicate)].to_dict("records")
        return replay_row(
            *self._parts(name), n, replicate, self.settings, self.machines, next(iter(stored), None)
        )

    def diagnose(self, name: str | None = None, *, progress: bool | None = None) -> "Diagnosis":
        """Runs more fits at the largest n to find out what limits a curve."""
        from dare.sweeps.diagnosis import diagnose_rate

        problem, estimator = self._parts(name)
        seed, rows = self.settings["seed"], self.rows(name)
        # The new fits are compared with these rows, so the code must still give them.
        for cell in rows[rows["status"] == "ok"].head(1).itertuples():
            self.replay(name, n=int(cell.n), replicate=int(cell.replicate))
        return diagnose_rate(self.rate(name), rows, problem, estimator, seed, progress)

    def _parts(self, name: str | None) -> tuple[Any, Any]:
        from dare.sweeps.replay import rebuild

        problem, estimator = self.locate(name)
        if self.experiment:
            return self.experiment.problems[problem], self.experiment.estimators[estimator]
        described = self.settings["problems"][problem]["settings"]
        return rebuild(described), rebuild(self.settings["estimators"][estimator])

    def __str__(self) -> str:
        return "\n".join([str(self.summary()), *self.caveats()])

    __repr__ = __str__

    def scope(self) -> str:
        """The sizes, the replicates and the seed that were asked for, in a sentence."""
        sizes, replicates, seed = (self.settings[key] for key in ("sizes", "replicates", "seed"))
        return f"n = {sizes[0]} to {sizes[-1]}, {replicates} replicates, seed {seed}."

    def caveats(self) -> list[str]:
        """What is true of the whole run and must be said beside its rates."""
        lines = [f"Unfinished: {self.missing} fits have not been run."] if self.missing else []
        if self.beyond:
            lines.append(
                f"The folder holds {self.beyond} more fits, which were not asked for and are left "
                "out here. `dare fit` on the folder reports them all."
            )
        for column, what in ("warning", "warned"), ("retries", "were retried after failing"):
            if column in self.table:
                for estimator, rows in self.table.dropna(subset=column).groupby("estimator"):
                    example = f": {rows[column].iloc[0]}" if column == "warning" else "."
                    lines.append(f"{estimator}: {len(rows)} fits {what}{example}")
        failed = self.table[self.table["status"] != "ok"]
        for (estimator, status), rows in failed.groupby(["estimator", "status"], sort=False):
            lines.append(
                f"{estimator}: {len(rows)} fits have status {status!r}: {rows['reason'].iloc[0]}"
            )
        for path in self.table["path"].dropna().unique() if "path" in self.table else ():
            if path not in ("xla", "fused"):
                lines.append(f"Networks were trained through {path}.")
        return lines

    def _repr_html_(self) -> str:
        from dare.report.plots import inline_image

        summary = self.summary()
        return summary.html(self.caveats()) + (inline_image(summary.rates) if summary.rates else "")


def load(folder: str | os.PathLike[str]) -> Result:
    """Opens a stored run, finished or not. It runs no code from the folder."""
    folder = Path(folder).expanduser()
    machines, rows, settings = read_run(folder)
    return Result(table_of(rows, settings), settings, machines, folder)
