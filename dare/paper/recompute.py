"""Computes the stored tables again."""

import dataclasses
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from dare.core.checks import InputError
from dare.paper.tables import write_result, write_table
from dare.problems.domains import Mirror, Translation
from dare.problems.holder import Holder
from dare.reading.spec import Spec
from dare.results import sweeps
from dare.results.replay import replay

QUICK_SIZES, QUICK_REPLICATES = 5, 3
SEED = 2027


def targets() -> pd.DataFrame:
    """Targets in one dimension, and the default network's fits to 4,096 samples."""
    x, parts = np.linspace(0, 1, 1001)[:, None], []
    for beta in 0.5, 1, 2:
        fit = replay(Holder(beta, 1), "mlp", n=4096, seed=SEED)
        truth = fit.draw.target(x)  # type: ignore[attr-defined]
        parts.append(
            pd.DataFrame({"beta": beta, "x": x[:, 0], "target": truth, "fit": fit.model(x)})
        )
    return pd.concat(parts)


def features() -> pd.DataFrame:
    """Points of both domains before and after g: a translation, and the first mirror that fails."""
    translated = replay(Translation(beta=2), "discrepancy", n=4096, seed=SEED)
    mirrors = (
        replay(Mirror(beta=2), "discrepancy", n=4096, replicate=r, seed=SEED) for r in range(64)
    )
    mirrored = next(fit for fit in mirrors if fit.row["risk"] > 10 * fit.row["source_risk"])
    parts = []
    for scenario, fit in ("translation", translated), ("mirror", mirrored):
        for domain in "source", "target":
            x, y = (values[:200] for values in getattr(fit.draw, f"{domain}_test"))
            columns = {"x": x[:, 0], "feature": fit.model.features(x)[:, 0], "truth": y}
            parts.append(pd.DataFrame({"scenario": scenario, "domain": domain, **columns}))
    return pd.concat(parts)


def recompute(experiments: Path, out: Path, *, quick: bool) -> Path:
    """Runs every spec into `out`, resuming what is there, and returns the folder of new tables.

    Timings are copied, as only `benchmark.py` on an idle machine can measure them.
    """
    specs, results = sorted(experiments.glob("specs/*.toml")), out / "results"
    if not specs:
        raise InputError(
            f"{experiments} has no specs; run this in a checkout, or give --experiments"
        )
    results.mkdir(parents=True, exist_ok=True)
    for path in specs:
        print(path.stem, file=sys.stderr)
        experiment = Spec.read(path).experiment()
        if quick:
            sizes = experiment.sizes[:QUICK_SIZES]
            experiment = dataclasses.replace(experiment, sizes=sizes, replicates=QUICK_REPLICATES)
        write_result(results, path.stem, sweeps.run(experiment, out=out / path.stem, progress=True))
    write_table(results, "targets", targets())
    write_table(results, "features", features())
    shutil.copyfile(experiments / "results" / "speed.csv", results / "speed.csv")
    return results
