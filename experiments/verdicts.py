"""How often verdicts and intervals are right. Name some parts, or none for all.

    python experiments/verdicts.py simulated heavy

simulated  Curves with a known slope, through the whole procedure: stopping, tail and verdict.
heavy      Skewed columns, by their mean and by their median.
bare       The bare sweep's verdicts on 20 seeds.
faults     Real sweeps with a planted fault, and the cause that the diagnosis names.
savings    The training that `precision` takes on the atlas, beside that of equal replicates.
"""

import argparse
import collections
import dataclasses
import json
import tempfile
from pathlib import Path

import checks
import numpy as np
import pandas as pd
from scipy.stats import norm, t
from sklearn.dummy import DummyRegressor

import dare
from dare.rates.precision import PILOT, Precision
from dare.reading.spec import Spec
from dare.results import sweeps
from dare.sweeps.rounds import costs_of

SIZES = 2 ** np.arange(8, 15)
STEPS = np.arange(len(SIZES)) - len(SIZES) // 2
NOISES = {
    "like the bare sweep": (np.geomspace(0.19, 0.08, 7), 0.1),
    "like d = 1": (np.geomspace(0.5, 0.2, 7), 0.1),
    "one hard target": (np.full(7, 0.35), 0.85),
}
"""The spread of log risk at each size, and the share of its variance that a replicate shares."""
BENDS = [
    (0, 0),
    (0, 0.1),
    (0, -0.1),
    (0.1, 0.1),
    (-0.05, 0.1),
    (-0.1, 0.1),
    (0.1, -0.1),
    (-0.2, 0.2),
]
"""How far the slopes of the lower and of the upper half are from the theory's −0.5."""


def shocks(rng, replicates, shared):
    """Standard normal scores, correlated across n as those of nested samples are."""
    correlations = shared + (1 - shared) * 0.5 ** np.abs(np.subtract.outer(STEPS, STEPS))
    return rng.standard_normal((replicates, len(SIZES))) @ np.linalg.cholesky(correlations).T


def first_rows(risks, counts, sizes=SIZES):
    replicate, place = np.nonzero(np.arange(len(risks))[:, None] < np.asarray(counts)[None])
    return {"n": sizes[place], "replicate": replicate, "risk": risks[replicate, place]}


def to_precision(risks, precision, costs, theory=-0.5):
    """The rate at which a sweep would stop, if its replicates were the rows of `risks`."""
    counts = np.full(len(SIZES), PILOT)
    while True:
        rate = dare.fit_rate(first_rows(risks, counts), theory)
        grown = precision.next_counts(rate, counts, costs).clip(max=len(risks))
        if (grown == counts).all():
            return rate
        counts = grown


def one_scenario(rng, runs, noise, head, tail, replicates=None):
    """The shares of the runs whose interval covers, whose judged one does, and that match."""
    spreads, shared = NOISES[noise]
    logs = np.log(2) * STEPS * (-0.5 + np.where(STEPS < 0, head, tail))
    tally = collections.Counter()
    for _ in range(runs):
        risks = np.exp(logs + spreads * shocks(rng, replicates or 1500, shared) - spreads**2 / 2)
        if replicates:
            rate = dare.fit_rate(first_rows(risks, [replicates] * len(SIZES)), -0.5)
        else:
            rate = to_precision(risks, Precision(0.02), np.sqrt(SIZES))
        for name, stretch in ("covers", rate.stretches[0]), ("judged covers", rate.judged):
            truth = np.polyfit(np.log(stretch.sizes), logs[-len(stretch.sizes) :], 1)[0]
            tally[name] += stretch.interval[0] <= truth <= stretch.interval[1]
        tally["matches"] += rate.verdict == "matches"
        tally["on the tail"] += rate.bends
    return {name: 100 * count / runs for name, count in tally.items()}


def simulated(seed, runs):
    rng = np.random.default_rng(seed)
    for replicates in None, 16:
        for noise in NOISES:
            for head, tail in BENDS:
                shares = one_scenario(rng, runs, noise, head, tail, replicates)
                design = replicates or "±0.02"
                yield {"replicates": design, "noise": noise, "head": head, "tail": tail, **shares}


def heavy(seed, runs):
    rng, fading = np.random.default_rng(seed), np.linspace(1, 0.2, len(SIZES))
    laws = {
        "log-normal, 0.4": lambda z: np.exp(0.4 * z),
        "log-normal, 1.5": lambda z: np.exp(1.5 * z),
        "log-normal, 1.2 fading": lambda z: np.exp(1.2 * fading * z),
        "log-normal, 2 fading": lambda z: np.exp(2 * fading * z),
        "squared normal": np.square,
        "a third zeros": lambda z: np.maximum(z + 0.43, 0),
        "Pareto, 1.5 fading": lambda z: norm.cdf(z) ** (-fading / 1.5),
        "4% outliers at small n": lambda z: (
            np.exp(0.3 * z) * np.where(z > 1.75, 12**fading / 1.6, 1)
        ),
    }
    for name, law in laws.items():
        population = law(shocks(rng, 400_000, 0.2))
        for statistic, replicates in ("mean", 8), ("mean", 16), ("mean", 64), ("median", 16):
            centres = getattr(np, statistic)(population, axis=0)
            tally = collections.Counter()
            for _ in range(runs):
                risks = population[rng.integers(len(population), size=replicates)] / centres
                try:
                    rate = dare.fit_rate(
                        first_rows(risks / np.sqrt(SIZES), [replicates] * 7), statistic=statistic
                    )
                except dare.InputError:
                    tally["refused"] += 1
                    continue
                misses = rate.interval[0] > -0.5 or rate.interval[1] < -0.5
                tally.update({"covers": int(not misses), "withheld": int(bool(rate.heavy))})
                tally["misses unflagged"] += misses and not rate.heavy
            shares = {key: 100 * count / runs for key, count in tally.items()}
            yield {"law": name, "statistic": statistic, "replicates": replicates, **shares}


def bare(seed, runs):
    with tempfile.TemporaryDirectory() as folder:
        for each in range(seed, seed + 20):
            output, seconds, _ = checks.measured("sweep", "--seed", each, "--json", folder=folder)
            verdicts = {curve["estimator"]: curve["verdict"] for curve in json.loads(output)}
            yield {"seed": each, "seconds": seconds, **verdicts}


def faults(seed, runs):
    line, plane = dare.Holder(1, 1), dare.Holder(1, 2)
    planted = {
        "capacity": [(plane, dare.Sieve(width=16)), (plane, dare.MLP(width=4))],
        "optimisation": [(line, dare.MLP(steps=60)), (plane, dare.MLP(learning_rate=1e-4))],
        "a floor": [(dare.Holder(1, 1, errors="student-t(3)"), dare.MLP(loss="pinball(0.75)"))],
        "n too small": [
            (dare.Holder(1, 2, noise=60), dare.Sieve()),
            (dare.Holder(1, 2, noise=300), DummyRegressor(strategy="constant", constant=0)),
        ],
    }
    for cause, cases in planted.items():
        for problem, estimator in cases:
            result = dare.sweep(problem, estimator, seed=seed, precision=0.02, budget=32)
            found = result.rate().verdict, result.diagnose().cause
            yield {
                "planted": cause,
                "estimator": next(iter(result.curves)),
                "found": ", ".join(map(str, found)),
            }


def savings(seed, runs):
    """Equal replicates are credited with the best case: no pilot, no overshoot and known spreads."""
    atlas = Spec.read(Path(__file__).parent / "specs" / "atlas.toml").experiment()
    atlas = dataclasses.replace(atlas, seed=seed, replicates=PILOT, precision=Precision(0.01))
    result = sweeps.run(atlas, out=f"runs/savings-{seed}", progress=True)
    for name, (problem, estimator) in result.curves.items():
        rate, rows = result.rate(name), result.rows(name)
        costs = costs_of(atlas, (problem, estimator), rows)
        risks = rows.pivot(index="replicate", columns="n", values="risk")
        weights = np.polyfit(np.log(rate.sizes), np.eye(len(costs)), 1)[0]
        # Correlations come from the replicates that two sizes share, and spreads from all.
        scaled = weights * (risks.std() / risks.mean()).to_numpy()
        variance = scaled @ risks.corr().to_numpy() @ scaled
        equal = equal_replicates(variance, rate.stretches[0].half_width)
        spent = costs @ rate.replicates / costs.sum()
        widths = {"±": rate.stretches[0].half_width, "verdict": rate.verdict}
        yield {"curve": name, **widths, "spent": spent, "equal": equal, "ratio": spent / equal}


def equal_replicates(variance, half_width):
    counts = np.arange(2, 10_000)
    return counts[np.argmax(t.ppf(0.975, counts - 1) ** 2 * variance / counts <= half_width**2)]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (simulated, heavy, bare, faults, savings)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--seed", type=int, default=7100)
    parser.add_argument("--runs", type=int, default=1000, help="of each simulated scenario")
    options = parser.parse_args()
    for name in options.parts or parts:
        table = pd.DataFrame(parts[name](options.seed, options.runs))
        print(f"== {name}\n{table.to_string(index=False, float_format='%.3g')}", flush=True)
