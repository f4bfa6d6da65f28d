"""`dare fit`. It does not import JAX."""

import functools
import json
import sys
from typing import Any

from dare.core import checks
from dare.core.checks import InputError
from dare.rates.rate import fit_rate
from dare.reading.tables import read_curves
from dare.report.tables import Summary
from dare.results.result import load
from dare.theory import as_theory, minimax_exponent


def _theory(beta: float | None, dim: int | None, theory: float | None) -> float | None:
    if beta is None and dim is None:
        as_theory(theory)
        return theory
    if beta is None or dim is None or theory is not None:
        raise InputError("give both --beta and --dim, or --theory alone")
    checks.real("beta", beta, 0, above=True)
    checks.whole("dim", dim, 1)
    return minimax_exponent(beta, dim)


def fit_file(flags: dict[str, Any]) -> None:
    source, plot = flags["source"], flags["plot"]
    options = {"window": (flags["n_min"], flags["n_max"]), "margin": flags["margin"]}
    if (theory := _theory(flags["beta"], flags["dim"], flags["theory"])) is not None:
        options["theory"] = theory
    if plot is not None:
        checks.one_of("kind of picture", plot.suffix.lower(), (".png", ".pdf"))
        if plot.exists():
            raise InputError(f"{plot} exists; give a new file")
    caveats = []
    if source.is_dir():
        result = load(source)
        summary, caveats = (
            result.summary(column=flags["risk_column"] or "risk", **options),
            result.caveats(),
        )
    else:
        columns = {role: flags[f"{role}_column"] for role in ("n", "risk", "replicate")}
        by = [] if flags["by"] == ["none"] else flags["by"] or None
        curves = read_curves(source, **columns, by=by, decimal=flags["decimal"])
        summary = Summary.of(
            {name: functools.partial(fit_rate, rows, **options) for name, rows in curves.items()}
        )
    if not summary.rates or (summary.unfitted and not source.is_dir()):
        name, why = next(iter(summary.unfitted.items()), (source, "it holds no finished fit"))
        raise InputError(f"{name}: {why}")
    if plot is not None:
        from dare.report.plots import rates_figure, render

        plot.write_bytes(
            render(
                rates_figure(summary.rates, flags["risk_column"] or "risk"), plot.suffix[1:].lower()
            )
        )
    if flags["shapes"]:
        caveats += [
            f"{name}: {rate.shapes or 'These fits need five sizes.'}"
            for name, rate in summary.rates.items()
        ]
    print(json.dumps(summary.records(), indent=1) if flags["json"] else summary)
    for line in caveats:
        print(line, file=sys.stderr if flags["json"] else sys.stdout)
