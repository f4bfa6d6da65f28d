"""Whether the fused kernel's half precision moves the risk of the default MLP.

    python experiments/precision.py

Every data set is fitted twice: in float32, and in the kernel. Where the kernel cannot run, an
emulation of its rounding stands in. Training is chaotic, so one fit's risk moves by several per
cent under any change of rounding; the ratio of mean risks must be 1 within its error.
"""

import contextlib
from unittest import mock

import jax
import numpy as np
import pandas as pd

import dare
from dare import devices
from dare.networks import fused, steps
from dare.networks.fused.rounding import rounded_gradients
from dare.problems.base import Data, Keys, squared_error

CASES = [
    (dare.Holder(0.5, 1), 2**16, 1),
    (dare.Holder(2, 1), 2**16, 1),
    (dare.Holder(1, 2), 2**14, 1),
    (dare.Holder(1, 2), 2**14, 1e4),
    (dare.Holder(1, 2), 2**14, 1e-4),
    (dare.Holder(2, 1, noise=0.01), 2**14, 1),
]
"""The problem, n, and the factor that y is scaled by."""
SEED, REPLICATES = 2031, 12


def risks(problem, n, scale):
    def fit(replicates):
        draws = [problem.draw(Keys(SEED, r), n) for r in replicates]
        datas = [Data(draw.samples.x, scale * draw.samples.y) for draw in draws]
        fits = dare.MLP().fit_group(
            [Keys(SEED, r)("fit") for r in replicates], datas, problem.hints
        )
        return {
            r: squared_error(fit.model, draw.test.x, scale * draw.test.y)
            for r, fit, draw in zip(replicates, fits, draws, strict=True)
        }

    groups = np.array_split(np.arange(REPLICATES), min(devices.lanes(), REPLICATES))
    done = [pd.Series(part) for part in devices.as_completed(fit, groups, len(groups))]
    return pd.concat(done).sort_index()


def all_risks(change):
    jax.clear_caches()
    with change:
        return [risks(*case) for case in CASES]


def precision():
    emulated = bool(fused.unavailable(devices.current(), 1, (64,) * 3, 128))
    exact = all_risks(mock.patch.object(fused, "unavailable", return_value="it is being compared"))
    emulation = mock.patch.object(steps, "gradients", rounded_gradients)
    rounded = all_risks(emulation if emulated else contextlib.nullcontext())
    for (problem, n, scale), old, new in zip(CASES, exact, rounded, strict=True):
        ratio = new.mean(skipna=False) / old.mean(skipna=False)
        yield {
            "case": f"β={problem.beta}, d={problem.dim}, σ={problem.noise}, n={n}, y×{scale:g}",
            "half precision": "emulated" if emulated else "kernel",
            "risk ratio": ratio,
            "standard error": (new - ratio * old).sem() / old.mean(),
        }


def main():
    print(pd.DataFrame(precision()).to_string(index=False, float_format="%.3f"))


if __name__ == "__main__":
    main()
