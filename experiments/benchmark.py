"""dare beside its peers, in one run: equal work at the same loss, and time to equal risk.

    python experiments/benchmark.py                # everything, on the default device
    python experiments/benchmark.py --only work --out speed.csv

Equal work: the same data, layers, optimiser (Adam at 1e-3), batch size and steps. Each program
starts from its own usual initialisation, and its time runs from arrays to trained networks.
`cold` is the first call, with compilation; `warm` is the best of the later ones. PyTorch is timed
if it is installed, and scikit-learn, which is slow, on two shapes. Run nothing else meanwhile.
"""

import argparse
import functools
import importlib.util
import time

import jax
import numpy as np
import optax
import pandas as pd
import peers

import dare
from dare import devices
from dare.problems.base import Keys

SHAPES = [
    (2, 3, 16),
    (2, 3, 32),
    (2, 3, 64),
    (2, 3, 128),
    (2, 2, 64),
    (2, 4, 64),
    (11, 2, 24),
    (5, 4, 96),
]
"""Inputs, hidden layers and width."""


def samples(problem, count, n):
    draws = [problem.draw(Keys(0, replicate), n) for replicate in range(count)]
    return draws, *(np.stack([draw.samples[i] for draw in draws]).astype("f") for i in (0, 1))


def clock(function):
    start = time.perf_counter()
    value = function()
    return time.perf_counter() - start, value


def equal_work(networks, steps, all_peers):
    for dim, depth, width in SHAPES:
        _, x, y = samples(dare.Holder(1, dim, min(dim, 2)), networks, 4096)
        x, y, key = jax.device_put(x), jax.device_put(y), jax.random.key(0)
        net = dare.MLP(
            width=width, depth=depth, steps=steps, optimizer=optax.adam(1e-3), validation=0
        )
        sizes = (dim, *[width] * depth, 1)
        programs = {
            "dare": functools.partial(dare.fit_many, net, key, x, y),
            "plain vmap": peers.plain_vmap(sizes, steps, key, x, y),
            "best XLA": peers.best_xla(sizes, steps, key, x, y),
        }
        if all_peers and importlib.util.find_spec("torch"):
            programs["PyTorch"] = peers.pytorch(sizes, steps, x, y)
        if all_peers and not devices.batching() and (depth, width) in ((3, 32), (3, 64)):
            programs["scikit-learn"] = peers.scikit_learn(sizes, steps, x, y)
        # Taking turns spreads any drift of the machine over all programs.
        runs = [{name: clock(run) for name, run in programs.items()} for _ in range(3)]
        for name in programs:
            cold, predict = runs[0][name]
            yield {
                "test": "equal work",
                "case": f"{depth}×{width}, d={dim}",
                "program": name,
                "cold": cold,
                "warm": min(run[name][0] for run in runs[1:]),
                "loss": float(np.mean((np.asarray(predict(x)) - np.asarray(y)) ** 2)),
            }


def equal_risk(cases, replicates):
    """`loss` is here the largest ratio, over the sizes, of the mean risk to the peer's."""
    sizes = [2**k for k in range(8, 17)]
    for beta, dim in cases:
        problem, row = dare.Holder(beta, dim), {"test": "equal risk", "case": f"β={beta}, d={dim}"}
        draws, x, y = samples(problem, replicates, sizes[-1])
        test_x, test_y = (np.stack([draw.test[i] for draw in draws]) for i in (0, 1))
        cold, warm, theirs = 0, 0, []
        for n in sizes:
            # The peer compiles for each n. Timing that apart spares it a second, long run.
            arguments = jax.random.split(jax.random.key(0), replicates), x[:, :n], y[:, :n], test_x
            compiling, program = clock(lambda a=arguments: peers.tuned_adam.lower(*a).compile())
            running, values = clock(lambda a=arguments, p=program: np.asarray(p(*a)))
            cold, warm = cold + compiling + running, warm + running
            theirs.append(np.mean((values - test_y) ** 2))
        yield {**row, "program": "plain vmap", "cold": cold, "warm": warm, "loss": 1.0}
        for name, estimator in {
            "sieve": dare.Sieve(),
            "sieve, width 512": dare.Sieve(width=512),
            "mlp": dare.MLP(),
        }.items():
            sweep = functools.partial(
                dare.sweep, problem, estimator, sizes, replicates, progress=False
            )
            (cold, _), (warm, result) = clock(sweep), clock(sweep)
            worst = np.max(result.rate().mean_risk / np.array(theirs))
            yield {**row, "program": f"dare: {name}", "cold": cold, "warm": warm, "loss": worst}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=["work", "risk"])
    parser.add_argument("--jax-only", action="store_true", help="skip PyTorch and scikit-learn")
    parser.add_argument("--out", help="a CSV file for the table")
    options, accelerated = parser.parse_args(), devices.batching()
    rows = []
    if options.only != "risk":
        rows += equal_work(
            *((1056, 2000) if accelerated else (32, 300)), all_peers=not options.jax_only
        )
    if options.only != "work":
        rows += equal_risk([(1, 1), (1, 2)], 16 if accelerated else 4)
    table = pd.DataFrame(rows).assign(device=devices.describe(), jax=jax.__version__)
    peer = table[table["program"] == "plain vmap"].set_index("case")
    for phase in "cold", "warm":
        table[f"{phase} speed-up"] = table["case"].map(peer[phase]) / table[phase]
    print(table.drop(columns=["device", "jax"]).to_string(index=False, float_format="%.3f"))
    if options.out:
        table.to_csv(options.out, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
