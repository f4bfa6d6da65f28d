"""A run with all that can be done with it. What needs JAX or matplotlib is imported on first use."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dare.core.checks import InputError
from dare.rates.rate import Rate
from dare.rates.run import Run
from dare.report.caveats import caveats
from dare.report.means import RiskTable
from dare.report.methods import methods_paragraph
from dare.report.tables import Summary
from dare.sweeps.rows import read_run, table_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from dare.results.diagnosis import Diagnosis
    from dare.results.replay import Replay
    from dare.sweeps.plan import Experiment


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result(Run):
    """The fits of a sweep. A curve is one estimator on one problem.

    With one problem a curve has its estimator's name, and with several `ESTIMATOR on PROBLEM`.

    Attributes:
        table: A row per fit: `estimator`, `n`, `replicate`, `risk`, `status`, `reason` and
            `problem`; then the metrics, the settings at that n, and diagnostics.
        settings: The resolved experiment.
        machines: The device and the package versions of each process that added fits.
        folder: Where the run is stored, if it is.
        beyond: How many more fits the folder holds, which this experiment did not ask for.
    """

    folder: Path | None = None
    experiment: "Experiment | None" = None
    beyond: int = 0

    def summary(self, **options: Any) -> Summary:
        """The rates of all curves, to print or to export. The options are those of `rate`."""
        return Summary.of_run(self, **options)

    def plot(
        self, ax: "Axes | None" = None, *, names: Sequence[str] = (), **options: Any
    ) -> "Axes":
        """Draws the curves, or those in `names`, on a given or a new Axes, and returns it.

        The options are those of `rate`.
        """
        from dare.report.plots import plot_rates

        rates, labels = self._to_draw(names, options)
        return plot_rates(rates, ax, **labels)

    def plot_multiples(
        self, ax: "Axes | None" = None, *, names: Sequence[str] = (), **options: Any
    ) -> "Axes":
        """Like `plot`, but draws the risk over the reference."""
        from dare.report.plots import plot_multiples

        rates, labels = self._to_draw(names, options)
        if not any(rate.reference for rate in rates.values()):
            raise InputError("these curves have no reference; only the risk on Holder targets has")
        return plot_multiples(rates, ax, **labels)

    def _to_draw(
        self, names: Sequence[str], options: dict[str, Any]
    ) -> tuple[dict[str, Rate], dict[str, str]]:
        rates = {name: self.rate(name, **options) for name in names}
        rates = rates or self.summary(**options).rates
        labels = {"ylabel": self.metric_in_words(options.get("column", "risk"))}
        if len(problems := {self.locate(name)[0] for name in rates}) == 1:
            rates = {self.locate(name)[1]: rate for name, rate in rates.items()}
            labels["title"] = problems.pop()
        return rates, labels

    def risk_table(self, **options: Any) -> RiskTable:
        """The mean and its standard error by n and estimator, with `latex()` and `markdown()`.

        The options are those of `rate`.
        """
        return self.summary(**options).risk_table()

    def methods(self, column: str = "risk") -> str:
        """A paragraph for a paper that says how the numbers of a column were made."""
        self.check_options(column)
        return methods_paragraph(self, column)

    def replay(self, name: str | None = None, *, n: int, replicate: int = 0) -> "Replay":
        """Runs one fit again, alone, and returns its data, its model and its training curve."""
        from dare.results.replay import replay_row

        rows = self.rows(name)
        stored = rows[(rows["n"] == n) & (rows["replicate"] == replicate)].to_dict("records")
        fit = replay_row(
            *self._parts(name), n, replicate, self.settings, self.machines, next(iter(stored), None)
        )
        names = dict(zip(("problem", "estimator"), self.locate(name), strict=True))
        return dataclasses.replace(fit, row=fit.row | names)

    def diagnose(self, name: str | None = None, *, progress: bool | None = None) -> "Diagnosis":
        """Runs more fits at the largest n to find out what limits a curve's risk."""
        from dare.results.diagnosis import diagnose_rate

        problem, estimator = self._parts(name)
        seed, rows = self.settings["seed"], self.rows(name)
        # The new fits are compared with these rows, so the code must still give them.
        for cell in rows[rows["status"] == "ok"].head(1).itertuples():
            self.replay(name, n=int(cell.n), replicate=int(cell.replicate))
        return diagnose_rate(self.rate(name), rows, problem, estimator, seed, progress)

    def _parts(self, name: str | None) -> tuple[Any, Any]:
        from dare.sweeps.identity import rebuild

        problem, estimator = self.locate(name)
        if self.experiment:
            return self.experiment.problems[problem], self.experiment.estimators[estimator]
        described = self.settings["problems"][problem]["settings"]
        return rebuild(described), rebuild(self.settings["estimators"][estimator])

    def scope(self) -> str:
        """The sizes, the replicates and the seed that were asked for, in a sentence."""
        sizes, replicates, seed = (self.settings[key] for key in ("sizes", "replicates", "seed"))
        if self.precision and len(self.table):
            counts = self.table.groupby(["problem", "estimator", "n"]).size()
            replicates = f"{counts.min()} to {counts.max()}"
            return (
                f"n = {sizes[0]} to {sizes[-1]}, {replicates} replicates for a precision of "
                f"±{self.precision.half_width:g}, seed {seed}."
            )
        return f"n = {sizes[0]} to {sizes[-1]}, {replicates} replicates, seed {seed}."

    def caveats(self) -> list[str]:
        """What is true of the whole run and must be said beside its rates."""
        lines = caveats(self)
        if self.beyond:
            lines.append(
                f"The folder holds {self.beyond} more fits, which were not asked for and are left "
                "out here. `dare fit` on the folder reports them all."
            )
        return lines

    def summaries(self) -> dict[str, Summary]:
        """The summary of the risk and of each metric, by column."""
        return {column: self.summary(column=column) for column in ("risk", *self.metrics)}

    def __str__(self) -> str:
        return "\n".join(["\n\n".join(map(str, self.summaries().values())), *self.caveats()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from dare.report.plots import inline_image

        parts = []
        for column, summary in self.summaries().items():
            parts.append(summary.html(self.caveats() if column == "risk" else ()))
            if summary.rates:
                parts.append(inline_image(summary))
        return "".join(parts)


def load(folder: str | os.PathLike[str]) -> Result:
    """Opens a stored run, finished or not. It runs no code from the folder."""
    folder = Path(folder).expanduser()
    machines, rows, settings = read_run(folder)
    return Result(table_of(rows, settings), settings, machines, folder)
