"""dare beside its peers, in one run, on the default device. Run nothing else meanwhile.

    python experiments/benchmark.py --out speed.csv    # every part
    python experiments/benchmark.py --only work

work       The same data, layers, optimiser (Adam at 1e-3), batch size and steps. Each program starts
           from its own usual initialisation, and its time runs from arrays to trained networks.
           PyTorch is timed if it is installed, and scikit-learn, which is slow, on two shapes.
risk       The time to the risk of a tuned network in plain vmap, over n = 2⁸ to 2¹⁶.
commands   A bare `dare sweep` and, on an accelerator, the ten cases with the default MLP.
precision  The table of `precision.py`. On the CPU it runs only if it is named.

`cold` is the first call, with compilation; `warm` is the best of the later ones.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import tempfile
import time
from pathlib import Path

import checks
import jax
import numpy as np
import optax
import pandas as pd
import peers
import precision

import dare
from dare.core.data import Keys
from dare.reading.spec import Spec
from dare.results import sweeps
from dare.runtime import devices

SHAPES = [
    (2, 3, 16),
    (2, 3, 32),
    (2, 3, 64),
    (2, 3, 128),
    (2, 2, 64),
    (2, 4, 64),
    (11, 2, 24),
    (5, 4, 96),
    (1, 4, 20),
    (7, 3, 40),
    (16, 2, 112),
]
"""Inputs, hidden layers and width."""
SEED = 2031
ATLAS = Path(__file__).resolve().parent / "specs" / "atlas.toml"


def samples(problem, count, n):
    draws = [problem.draw(Keys(SEED, replicate), n) for replicate in range(count)]
    return draws, *(np.stack([draw.samples[i] for draw in draws]).astype("f") for i in (0, 1))


def clock(function):
    start = time.perf_counter()
    value = function()
    return time.perf_counter() - start, value


def peak_flops():
    """The speed of a large float32 product, in the faster of NumPy and XLA."""
    a = np.ones((2048, 2048), "f")
    b = jax.device_put(a)
    products = [lambda: a @ a, lambda: (b @ b).block_until_ready()]
    return 2 * 2048**3 / min(clock(product)[0] for product in products for _ in range(5))


def equal_work(networks, steps, all_peers):
    peak = None if devices.batching() else peak_flops()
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
        runs = [
            {
                name: clock(run)
                for name, run in programs.items()
                if turn < 2 or name != "scikit-learn"
            }
            for turn in range(6)
        ]
        row = {"test": "equal work", "case": f"{depth}×{width}, d={dim}"}
        if peak:
            flops = 6 * (depth - 1) * width**2 * peers.BATCH * steps * networks
            yield {**row, "program": "hidden products at peak", "warm": flops / peak}
        for name in programs:
            cold, predict = runs[0][name]
            yield {
                **row,
                "program": name,
                "cold": cold,
                "warm": min(run[name][0] for run in runs[1:] if name in run),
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
            "mlp": dare.MLP(),
            "mlp, two networks": dare.MLP(networks=2),
            "mlp, one network": dare.MLP(networks=1),
        }.items():
            sweep = functools.partial(
                dare.sweep, problem, estimator, sizes, replicates, SEED, progress=False
            )
            cold, result = clock(sweep)
            warm = clock(sweep)[0]
            worst = np.max(result.rate().mean_risk / np.array(theirs))
            yield {**row, "program": f"dare: {name}", "cold": cold, "warm": warm, "loss": worst}


def commands():
    """`cold` starts with no compiled code. `warm` is the same command again, or for the ten cases
    the second of two runs in this process."""
    row = {"test": "commands", "program": "dare"}
    with tempfile.TemporaryDirectory() as folder:
        cold, *again = (checks.measured("sweep", folder=folder)[1] for _ in range(4))
    yield {**row, "case": "dare sweep", "cold": cold, "warm": np.median(again)}
    if devices.batching():
        line = "sweep", ATLAS, "--estimator", "mlp", "--no-diagnose"
        with tempfile.TemporaryDirectory() as folder:
            cold = checks.measured(*line, folder=folder)[1]
        spec = Spec.read(ATLAS, "regression")
        spec.override({}, {}, ["mlp"], [], [])
        times = [clock(lambda: sweeps.run(spec.experiment(), progress=False))[0] for _ in range(2)]
        yield {**row, "case": "ten cases", "cold": cold, "warm": times[1]}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=["work", "risk", "commands", "precision"])
    parser.add_argument("--jax-only", action="store_true", help="skip PyTorch and scikit-learn")
    parser.add_argument("--work", type=int, nargs=2, metavar=("NETWORKS", "STEPS"))
    parser.add_argument("--out", help="a CSV file for the table of times")
    options = parser.parse_args()
    # The commands run in processes of their own, which need their share of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    accelerated = devices.batching()
    work = options.work or ((1056, 2000) if accelerated else (32, 300))
    parts = {
        "commands": commands(),
        "work": equal_work(*work, all_peers=not options.jax_only),
        "risk": equal_risk(itertools.product((0.5, 1, 2), (1, 2)), 16 if accelerated else 8),
    }
    rows = [row for name, part in parts.items() if options.only in (None, name) for row in part]
    if rows:
        report(pd.DataFrame(rows), options.out)
    if options.only == "precision" or (accelerated and not options.only):
        precision.main()


def report(table, out):
    peer = table[table["program"] == "plain vmap"].set_index("case")
    for phase in "cold", "warm":
        table[f"{phase} speed-up"] = table["case"].map(peer[phase]) / table[phase]
    print(table.to_string(index=False, float_format="%.3f", na_rep=""))
    if out:
        table = table.assign(device=devices.describe(), jax=jax.__version__)
        table.to_csv(out, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
