"""What is true of a whole run and must be said beside its rates."""

import collections
from collections.abc import Mapping
from typing import Any

from dare.core.hints import ASSUMED_BETA
from dare.rates.run import Run
from dare.report.tables import Summary

SYMBOLS = {"beta": "β", "dim": "d_g", "features": "g₀", "target_labels": "some target labels"}


def caveats(run: Run) -> list[str]:
    """One sentence for each thing."""
    lines = [f"Unfinished: {run.missing} fits have not been run."] if run.missing else []
    return [*lines, *_on_precision(run), *what_was_told(run), *on_problems(run), *_on_fits(run)]


def _on_precision(run: Run) -> list[str]:
    if (precision := run.precision) is None:
        return []
    rates = Summary.of_run(run).rates
    if not (wide := [name for name, rate in rates.items() if precision.shortfalls(rate).max() > 1]):
        return []
    return [
        f"The precision ±{precision.half_width:g} was not reached, for the slope or for its tail: "
        f"{'; '.join(wide)}. Unless the run was stopped or fits failed, the budget of "
        f"{precision.budget} replicates ran out; resume with a larger --budget."
    ]


def what_was_told(run: Run) -> list[str]:
    """What each estimator knew besides its samples, and which of them let a formula set their rate."""
    told = collections.defaultdict(list)
    formulas = {}
    for name, (_, estimator) in run.curves.items():
        recorded = run.recorded(name)
        if "told" in recorded:
            told[estimator].append(recorded["told"])
        if setting := recorded.get("formula_in_beta"):
            beta = "β" if "beta" in recorded["told"] else f"β, taken as {ASSUMED_BETA:g}"
            formulas[estimator] = (
                f"{estimator}: {setting} is a formula in {beta}, so its variance falls at a set "
                "rate on any target, even on a constant."
            )
    knowing = collections.defaultdict(list)
    for estimator, facts in told.items():
        knowing[_in_words(facts)].append(estimator)
    lines = [f"Told {what}: {'; '.join(names)}." for what, names in knowing.items()]
    return [*lines, *formulas.values()]


def _in_words(by_problem: list[Mapping[str, Any]]) -> str:
    facts = []
    for key, symbol in SYMBOLS.items():
        values = [told[key] for told in by_problem if key in told]
        if values and values[0] is True:
            facts.append(symbol)
        elif len(set(values)) == 1 and len(values) == len(by_problem):
            facts.append(f"{symbol} = {values[0]:g}")
        elif len(values) == len(by_problem):
            facts.append(f"each problem's {symbol}")
        elif values:
            facts.append(f"{symbol} where the problem has one")
    return " and ".join(facts) or "nothing but the samples"


def on_problems(run: Run) -> list[str]:
    """What the problems themselves ask to be said, each once."""
    problems = run.settings["problems"].values()
    return list(dict.fromkeys(line for each in problems for line in each.get("caveats", ())))


def _on_fits(run: Run) -> list[str]:
    table, lines = run.table, []
    if "warning" in table:
        for estimator, rows in table.dropna(subset="warning").groupby("estimator"):
            lines.append(f"{estimator}: {len(rows)} fits warned: {rows['warning'].iloc[0]}")
    if "retries" in table:
        for estimator, rows in table.dropna(subset="retries").groupby("estimator"):
            lines.append(f"{estimator}: {len(rows)} fits were retried after failing.")
    not_ok = table[table["status"] != "ok"]
    for (estimator, status), rows in not_ok.groupby(["estimator", "status"], sort=False):
        reason = rows["reason"].iloc[0]
        lines.append(f"{estimator}: {len(rows)} fits have status {status!r}: {reason}")
    for path in table["path"].dropna().unique() if "path" in table else ():
        if path not in ("xla", "fused"):
            lines.append(f"Networks were trained through {path}.")
    return lines
