"""dare beside its peers, in one run, on the default device. Run nothing else meanwhile.

    python experiments/benchmark.py --out speed.csv    # every part
    python experiments/benchmark.py --only work

work       The same data, layers, optimiser (Adam at 1e-3), batch size and steps. Each program starts
           from its own usual initialisation, and its time runs from arrays to trained networks.
           PyTorch is timed if it is installed, and scikit-learn, which is slow, on two shapes.
one-core   The same in a process that is pinned to one core, where times are steadier. Linux only.
risk       The time to the risk of a tuned network in plain vmap, over n = 2⁸ to 2¹⁶.

`cold` is the first call, with compilation; `warm` is the best of the later ones. For a GPU or a TPU,
`accelerator.py` runs a selection that ends within ten minutes.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import optax
import pandas as pd
import peers

import dare
from dare.core.data import Keys
from dare.networks import fused
from dare.runtime import devices

SHAPES = [
    (2, 3, 16),
    (2, 3, 32),
    (2, 3, 48),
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
ESTIMATORS = {
    "sieve": dare.Sieve(),
    "mlp": dare.MLP(),
    "mlp, two networks": dare.MLP(networks=2),
    "mlp, one network": dare.MLP(networks=1),
}
SEED = 2031
PASSES = 4
"""On shared cores a program can run at half speed for minutes, so each shape is timed again later."""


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


def contestants(shape, steps, x, y, *, all_peers):
    dim, depth, width = shape
    key, sizes = jax.random.key(0), (dim, *[width] * depth, 1)
    net = dare.MLP(width=width, depth=depth, steps=steps, optimizer=optax.adam(1e-3), validation=0)
    programs = {
        "dare": functools.partial(dare.fit_many, net, key, x, y),
        "plain vmap": peers.plain_vmap(sizes, steps, key, x, y),
        "best XLA": peers.best_xla(sizes, steps, key, x, y),
    }
    if not fused.unsuitable_device():
        portable = dataclasses.replace(net, backend="xla")
        programs["dare, portable"] = functools.partial(dare.fit_many, portable, key, x, y)
    if all_peers and devices.hardware().platform != "tpu" and importlib.util.find_spec("torch"):
        programs["PyTorch"] = peers.pytorch(sizes, steps, x, y)
    if all_peers and not devices.batching() and (depth, width) in ((3, 32), (3, 64)):
        programs["scikit-learn"] = peers.scikit_learn(sizes, steps, x, y)
    return programs


def equal_work(shapes, networks, steps, *, all_peers):
    rows, peak = [], 0
    for dim, depth, width in shapes:
        x, y = map(jax.device_put, samples(dare.Holder(1, dim, min(dim, 2)), networks, 4096)[1:])
        case = {"test": "equal work", "case": f"{depth}×{width}, d={dim}"}
        programs = contestants((dim, depth, width), steps, x, y, all_peers=all_peers)
        for name, run in programs.items():
            cold, predict = clock(run)
            loss = float(np.mean((np.asarray(predict(x)) - np.asarray(y)) ** 2))
            rows.append((case | {"program": name, "cold": cold, "warm": np.inf, "loss": loss}, run))
    for turn in range(PASSES):
        peak = 0 if devices.batching() else max(peak, peak_flops())
        for row, run in rows:
            # scikit-learn is so much slower that one more time tells enough.
            for _ in range(turn == 0 if row["program"] == "scikit-learn" else 2):
                row["warm"] = min(row["warm"], clock(run)[0])
    yield from (row for row, _ in rows)
    for dim, depth, width in shapes if peak else ():
        flops = 6 * (depth - 1) * width**2 * peers.BATCH * steps * networks
        case = {"test": "equal work", "case": f"{depth}×{width}, d={dim}"}
        yield case | {"program": "hidden products at peak", "warm": flops / peak}


def on_one_core(networks, steps):
    """XLA counts the cores when it starts, so this needs a process of its own."""
    core = str(min(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder:
        line = ["taskset", "--cpu-list", core, sys.executable, __file__, "--only", "work"]
        line += ["--jax-only", "--work", str(networks // 2), str(steps), "--out", f"{folder}/t.csv"]
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
        table = pd.read_csv(f"{folder}/t.csv", usecols=["case", "program", "cold", "warm", "loss"])
    yield from table.assign(test="equal work, one core").to_dict("records")


def equal_risk(cases, replicates, sizes, estimators):
    """`loss` is here the largest ratio, over the sizes, of the mean risk to the peer's."""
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
        for name, estimator in estimators.items():
            sweep = functools.partial(
                dare.sweep, problem, estimator, sizes, replicates, SEED, progress=False
            )
            cold, result = clock(sweep)
            warm = clock(sweep)[0]
            worst = np.max(result.rate().mean_risk / np.array(theirs))
            yield {**row, "program": f"dare: {name}", "cold": cold, "warm": warm, "loss": worst}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=["work", "one-core", "risk"])
    parser.add_argument("--jax-only", action="store_true", help="skip PyTorch and scikit-learn")
    parser.add_argument("--work", type=int, nargs=2, metavar=("NETWORKS", "STEPS"))
    parser.add_argument("--out", help="a CSV file for the table of times")
    options = parser.parse_args()
    accelerated = devices.batching()
    work = options.work or ((1056, 2000) if accelerated else (32, 300))
    cases, sizes = itertools.product((0.5, 1, 2), (1, 2)), [2**k for k in range(8, 17)]
    parts = {
        "work": equal_work(SHAPES, *work, all_peers=not options.jax_only),
        "one-core": on_one_core(*work) if sys.platform == "linux" and not accelerated else [],
        "risk": equal_risk(cases, 16 if accelerated else 8, sizes, ESTIMATORS),
    }
    rows = [row for name, part in parts.items() if options.only in (None, name) for row in part]
    report(with_speed_ups(pd.DataFrame(rows)), options.out)


def with_speed_ups(table):
    peer = table[table["program"] == "plain vmap"]
    beside = table[["test", "case"]].merge(peer, how="left")
    return table.assign(
        **{f"{each} speed-up": beside[each] / table[each] for each in ("cold", "warm")}
    )


def report(table, out):
    print(table.to_string(index=False, float_format="%.3f", na_rep=""))
    if out:
        table = table.assign(device=devices.describe(), jax=jax.__version__)
        table.to_csv(out, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
