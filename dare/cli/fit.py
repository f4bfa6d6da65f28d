"""`dare fit`. It does not import JAX."""

import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import Any

from dare.core import checks
from dare.core.checks import InputError
from dare.rates.rate import fit_rate
from dare.rates.risks import check_window
from dare.reading.columns import power_of_error
from dare.reading.tables import Choices, read_table
from dare.report.tables import Summary
from dare.results.result import load
from dare.theory import Theory, minimax_exponent

Flags = dict[str, Any]


def fit_file(flags: Flags) -> None:
    source, plot, table = flags["source"], flags["plot"], flags["table"]
    options = {
        "window": (flags["n_min"], flags["n_max"]),
        "margin": flags["margin"],
        "statistic": "median" if flags["median"] else "mean",
    }
    check_window(options["window"])
    checks.real("margin", flags["margin"], 0, above=True)
    _theory(flags, "risk")
    _check_new("picture", plot, ".png", ".pdf")
    _check_new("table", table, ".tex", ".md")

    summary, remarks = (_of_run if source.is_dir() else _of_file)(flags, options)
    if not summary.rates:
        name, why = next(iter(summary.unfitted.items()), (source, "it holds no finished fit"))
        raise InputError(" ".join([f"{name}: {why}.", *remarks[: not source.is_dir()]]))
    if plot is not None:
        from dare.report.plots import panels_figure, render

        plot.write_bytes(render(panels_figure(summary), plot.suffix[1:].lower()))
    if table is not None:
        means = summary.risk_table()
        table.write_text(
            means.latex() if table.suffix.lower() == ".tex" else means.markdown(), "utf-8"
        )
    if flags["shapes"]:
        remarks += [
            f"{name}: {rate.shapes or 'These fits need five sizes.'}"
            for name, rate in summary.rates.items()
        ]
    print(json.dumps(summary.records(), indent=1) if flags["json"] else summary)
    for line in remarks:
        print(line, file=sys.stderr if flags["json"] else sys.stdout)


def _check_new(what: str, path: Path | None, *suffixes: str) -> None:
    if path is not None:
        checks.one_of(f"kind of {what}", path.suffix.lower(), suffixes)
        if path.exists():
            raise InputError(f"{path} exists; give a new file")


def _theory(flags: Flags, column: str) -> Theory | None:
    """The theory that the flags give a column. That of β and d is for a squared error."""
    beta, dim, exponent, log_power = (flags[key] for key in ("beta", "dim", "theory", "log_power"))
    if beta is None and dim is None:
        if exponent is None and log_power:
            raise InputError("--log-power needs --theory, or --beta and --dim")
        return None if exponent is None else Theory(exponent, log_power)
    if beta is None or dim is None or exponent is not None:
        raise InputError("give both --beta and --dim, or --theory alone")
    checks.real("beta", beta, 0, above=True)
    checks.whole("dim", dim, 1)
    power = power_of_error(column)
    return None if power is None else Theory(power * minimax_exponent(beta, dim), log_power)


def _on_theory(flags: Flags, column: str) -> list[str]:
    if flags["beta"] is None or (power := power_of_error(column)) == 1:
        return []
    if power is None:
        return [
            f"β and d give the theory of a squared error, which {column} is not; give --theory."
        ]
    return [f"{column} is the root of a squared error, so its theory is −β/(2β+d)."]


def _of_run(flags: Flags, options: dict[str, Any]) -> tuple[Summary, list[str]]:
    column, *others = flags["risk_column"] or ["risk"]
    for_files = "n_column", "replicate_column", "by", "wide", "sheet", "decimal"
    if others or any(flags[name] for name in for_files):
        raise InputError("a run takes one --risk-column, and no other flag about columns")
    result = load(flags["source"])
    if theory := _theory(flags, column):
        options = options | {"theory": theory}
    return result.summary(column=column, **options), result.caveats() + _on_theory(flags, column)


def _of_file(flags: Flags, options: dict[str, Any]) -> tuple[Summary, list[str]]:
    choices = Choices(
        n=flags["n_column"],
        risks=flags["risk_column"] or [],
        replicate=flags["replicate_column"],
        by=[] if flags["by"] == ["none"] else flags["by"] or None,
        **{name: flags[name] for name in ("decimal", "wide", "sheet")},
    )
    curves, risks, account = read_table(flags["source"], choices)
    # Each curve is fitted under the file's name for its risk, so that messages use that name.
    names = {name: "risk" if risks[name] in rows else risks[name] for name, rows in curves.items()}
    fits = {
        name: functools.partial(
            fit_rate,
            rows.rename(columns={"risk": names[name]}),
            _theory(flags, risks[name]),
            column=names[name],
            **options,
        )
        for name, rows in curves.items()
    }
    columns = list(dict.fromkeys(risks.values()))
    summary = dataclasses.replace(
        Summary.of(fits),
        metric=columns[0] if len(columns) == 1 else "risk",
        places={name: (flags["source"].name, name) for name in curves},
    )
    remarks = [account, *(line for each in columns for line in _on_theory(flags, each))]
    if flags["beta"] is not None or flags["theory"] is not None:
        remarks += _without_rising_verdicts(summary)
    return summary, remarks


def _without_rising_verdicts(summary: Summary) -> list[str]:
    """Takes the theory from curves that surely rise, such as an accuracy, and says so."""
    remarks = []
    for name, rate in summary.rates.items():
        if rate.interval[0] > 0:
            summary.rates[name] = dataclasses.replace(rate, theory=None)
            remarks.append(
                f"{name}: {summary.metric} rises with n, so it gets no verdict from the theory of a "
                "risk. For a score such as an accuracy, fit its distance from the best possible."
            )
    return remarks
