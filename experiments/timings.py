"""The seconds of every feature, as a command and in Python, when small and at ten times the usual n.

    python experiments/timings.py             # all of them, on an idle machine
    python experiments/timings.py mlp aligned

Each time is that of a new process with nothing compiled. A sweep has two replicates, at n = 128 and
256 or at 81,920 and 163,840. `fit` reads 40 rows or a million, of five columns. The command also
stores the run and draws its figures.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checks
import numpy as np
import pandas as pd

SIZES = {"small": (128, 256), "large": (81_920, 163_840)}
ROWS = {"small": 40, "large": 10**6}
SWEEPS = {
    "mlp": ("holder", "mlp"),
    "sieve": ("holder", "sieve"),
    "sparse": ("holder", "sparse"),
    "composite": ("additive", "composite"),
    "greedy": ("piecewise", "greedy"),
    "wavelet": ("besov", "wavelet"),
    "kernel-ridge": ("anisotropic", "kernel-ridge"),
    "local-polynomial": ("composition", "local-polynomial"),
    "knn": ("least-favourable", "knn"),
    "classification": ("classification", "mlp"),
    "quantile": ("quantile", "mlp"),
}
"""Every estimator and every problem appears at least once."""
SHORTHANDS = {
    "classification": "dare.Holder(response='binary')",
    "quantile": "dare.Holder(1, 1, quantile=0.5, errors='cauchy')",
}
ADAPTATIONS = {
    "discrepancy": ("translation", "discrepancy"),
    "aligned": ("warp", "aligned"),
    "aligned, oblique": ("oblique", "aligned"),
    "quantiles": ("skewed", "quantiles"),
    "dann": ("scaling", "dann"),
    "importance-weighting": ("covariate-shift", "importance-weighting"),
    "semi-supervised": ("impossible", "semi-supervised"),
}


def calls(feature, size, folder):
    """The command's arguments, and the line of Python that does the same."""
    if feature == "fit":
        rng = np.random.default_rng(0)
        n = 2 ** rng.integers(6, 16, ROWS[size])
        methods = rng.choice(["mlp", "knn", "forest", "svr"], len(n))
        table = pd.DataFrame({"method": methods, "n": n})
        table["seed"] = table.groupby(["method", "n"]).cumcount()
        table["mse"], table["seconds"] = n**-0.5 * rng.lognormal(0, 0.3, len(n)), rng.random(len(n))
        table.to_csv(Path(folder) / "t.csv", index=False)
        return ["fit", "t.csv"], "print(*map(dare.fit_rate, dare.read_curves('t.csv').values()))"
    sizes = SIZES[size]
    flags = ["--n-min", sizes[0], "--n-max", sizes[1], "--replicates", 2]
    if feature in ADAPTATIONS:
        scenario, method = ADAPTATIONS[feature]
        line = ["adapt", "--scenario", scenario, "--method", method, *flags]
        return line, f"print(dare.adapt({scenario!r}, {method!r}, {sizes}, 2))"
    problem, estimator = SWEEPS[feature]
    line = ["sweep", "--problem", problem, "--estimator", estimator, "--no-diagnose", *flags]
    made = SHORTHANDS.get(problem, f"dare.catalogue.PROBLEMS[{problem!r}]()")
    return line, f"import dare.catalogue; print(dare.sweep({made}, {estimator!r}, {sizes}, 2))"


def seconds(feature, size):
    with tempfile.TemporaryDirectory() as folder:
        arguments, statement = calls(feature, size, folder)
        as_a_command = checks.measured(*arguments, folder=folder)[1]
        start = time.perf_counter()
        line = [sys.executable, "-c", f"import dare; {statement}"]
        subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return as_a_command, time.perf_counter() - start


if __name__ == "__main__":
    print(f"{'':22}{'small':>16}{'large':>16}\n{'':22}" + f"{'command':>8}{'Python':>8}" * 2)
    for feature in sys.argv[1:] or [*SWEEPS, *ADAPTATIONS, "fit"]:
        times = [each for size in SIZES for each in seconds(feature, size)]
        print(f"{feature:22}" + "".join(f"{each:8.1f}" for each in times), flush=True)
