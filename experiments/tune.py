"""Tunes the constants of `dare.training.defaults.Tuning`, starting from their present values.

    python experiments/tune.py --generations 15

Each generation multiplies the constants by random factors and by their inverses, fits the same new
data sets with both, and moves towards the better. The score is the mean log risk plus a little of
the log work. The smoothnesses and the seeds are not those of any reported result. A generation
takes about a minute on two cores. Round the values, and judge them with `networks.py`.
"""

import argparse
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import dare
from dare.estimators.compiled import call
from dare.runtime.allowance import cores
from dare.training.defaults import Tuning

SEED = 777
SMALL = [(beta, dim) for beta in (0.55, 1.1, 2.2) for dim in (1, 2)] + [(1.1, 3), (2.2, 3)]
CASES = [(*case, 2**k) for case in SMALL for k in (8, 11, 14, 16)]
CASES += [(beta, dim, 2**19) for beta in (1.1, 2.2) for dim in (1, 2)]
PAIRS = 5
SPREAD = 0.3
"""The standard deviation of the logarithm of a factor."""
PRICE_OF_WORK = 0.05
"""Twice the work must lower the risk by about 3.5%."""


def risk_and_work(tuning, problem, draw):
    net, (n, dim) = dare.MLP(), draw.samples.x.shape
    # As arrays, the constants need no new compilation.
    constants = Tuning(*(np.asarray(value, np.float32) for value in tuning))
    program = dataclasses.replace(net.program(n, dim, problem.hints), tuning=constants)
    fit = net.compile(call, n, problem.hints)(program, jax.random.key(0), net.pad(draw.samples))
    steps, networks, width = (float(fit.diagnostics[k]) for k in ("steps", "networks", "width"))
    return draw.score(fit.model)["risk"], steps * networks * width**2


def score(tuning, draws):
    with ThreadPoolExecutor(cores()) as pool:
        risks, works = np.transpose(list(pool.map(lambda d: risk_and_work(tuning, *d), draws)))
    return np.log(risks).mean() + PRICE_OF_WORK * np.log(works.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=15)
    logs, rng = np.log(Tuning()), np.random.default_rng(SEED)
    for generation in range(parser.parse_args().generations):
        problems = [(dare.Holder(beta, dim), n) for beta, dim, n in CASES]
        draws = [(each, each.draw(dare.Keys(SEED, generation), n)) for each, n in problems]
        moves = SPREAD * rng.normal(size=(PAIRS, len(logs)))
        gains = np.array(
            [
                score(np.exp(logs - move), draws) - score(np.exp(logs + move), draws)
                for move in moves
            ]
        )
        # The steps shrink, so that the noise of single data sets averages out.
        logs += 0.5 / (1 + generation / 8) * gains @ moves / np.linalg.norm(gains)
        print(
            *(f"{k}={v:.3g}" for k, v in zip(Tuning._fields, np.exp(logs), strict=True)), flush=True
        )


if __name__ == "__main__":
    main()
