"""What other losses, activations and metrics cost and give. Run nothing else meanwhile.

    python experiments/extensions.py [time] [risk] [sup]

time   The time of 8 networks × 1,000 steps after compilation, over that of the default MLP.
risk   The mean risk over that of the default MLP, on problems that no default was tuned on.
sup    The metric `sup` over the largest error on a dense grid.
"""

import sys
import time as clock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dare

SEED = 2041
ACTIVATIONS = "leaky-relu", "tanh", "silu", "gelu", "elu", "softplus", "sine"


def log_cosh(prediction, y):
    return jnp.logaddexp(prediction - y, y - prediction)


def mish(v):
    return v * jnp.tanh(jax.nn.softplus(v))


VARIANTS = {
    "default": {},
    "absolute": {"loss": "absolute"},
    "huber": {"loss": "huber"},
    "log-cosh, as a function": {"loss": log_cosh},
    **{name: {"activation": name} for name in ACTIVATIONS},
    "mish, as a function": {"activation": mish},
}


def time():
    rng = np.random.default_rng(SEED)
    x = rng.random((8, 4096, 2), "f")
    y = np.sin(5 * x[..., 0]) + rng.standard_normal((8, 4096), "f")
    ratios = {}
    for width in 32, 64, 128:
        networks = {
            name: dare.MLP(width=width, depth=3, steps=1000, validation=0, **settings)
            for name, settings in VARIANTS.items()
        }
        seconds = {name: [] for name in networks}
        # Taking turns spreads any drift of the machine. The first turn also compiles.
        for _ in range(4):
            for name, network in networks.items():
                start = clock.perf_counter()
                dare.fit_many(network, jax.random.key(0), x, y)
                seconds[name].append(clock.perf_counter() - start)
        best = pd.DataFrame(seconds).min()
        ratios[f"3 × {width}"] = best / best["default"]
    return pd.DataFrame(ratios)


def risk():
    problems = [
        dare.Holder(1.5, 3, name="β=1.5, d=3"),
        dare.Holder(0.7, 1, name="β=0.7, d=1"),
        dare.Holder(1.5, 3, errors="student-t(1.5)", name="β=1.5, d=3, t(1.5)"),
    ]
    networks = [dare.MLP(name=name, **settings) for name, settings in VARIANTS.items()]
    networks.append(dare.Neural(lambda key, dim: eqx.nn.MLP(dim, 1, 64, 3, key=key)))
    table = dare.sweep(problems, networks, [4096], 8, SEED, progress=False).table
    print(table["status"].value_counts().to_string())
    means = table.pivot_table("risk", "estimator", "problem", sort=False)
    return means / means.loc["default"]


def sup():
    shares = {}
    for beta, dim, per_axis in (0.5, 1, 2**20), (1, 2, 1500), (2, 3, 130):
        axes = np.meshgrid(*[np.linspace(0, 1, per_axis, dtype="f")] * dim)
        grid = np.stack(axes, axis=-1).reshape(-1, dim)
        problem, ratios = dare.Holder(beta, dim, metrics="sup"), []
        for replicate in range(4):
            fit = dare.replay(
                problem, dare.Sieve(width=256), n=2**14, replicate=replicate, seed=SEED
            )
            ratios.append(fit.row["sup"] / np.abs(fit.model(grid) - fit.draw.target(grid)).max())
        shares[f"β={beta}, d={dim}"] = float(np.mean(ratios))
    return pd.Series(shares)


if __name__ == "__main__":
    parts = {"time": time, "risk": risk, "sup": sup}
    for name in sys.argv[1:] or parts:
        print(parts[name]().to_string(float_format="%.2f"), end="\n\n")
