"""Whether the fused kernel's half precision moves the risk of the default MLP.

    python experiments/precision.py

Every data set is fitted twice: in float32, and in the kernel. Where the kernel cannot run, an
emulation of its rounding stands in. Training is chaotic, so one fit's risk moves by several per
cent under any change of rounding; the ratio of mean risks must be 1 within its error.
"""

import contextlib
import dataclasses
from unittest import mock

import jax
import pandas as pd

import dare
from dare.core.data import Data
from dare.networks import fused
from dare.networks.fused.rounding import rounded_gradients
from dare.networks.steps import RELU_SQUARED
from dare.runtime import devices
from dare.training.empirical_risk import EmpiricalRisk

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(dare.Holder):
    """The same data in other units."""

    scale: float = 1.0

    def draw(self, keys, n):
        draw = super().draw(keys, n)
        samples, test = (Data(x, self.scale * y) for x, y in (draw.samples, draw.test))
        return dataclasses.replace(draw, samples=samples, test=test)


def risks(problem, n, scale):
    scaled = Scaled(**dataclasses.asdict(problem), scale=scale)
    table = dare.sweep(scaled, dare.MLP(), [n], REPLICATES, SEED, progress=False).table
    return table["risk"].where(table["status"] == "ok")


def all_risks(change):
    jax.clear_caches()
    with change:
        return [risks(*case) for case in CASES]


def precision():
    emulated = bool(fused.unavailable(devices.current(), 1, (64,) * 3, 128))
    exact = all_risks(mock.patch.object(fused, "unavailable", return_value="it is being compared"))
    in_half = RELU_SQUARED._replace(
        gradient=lambda net, x, y, _: rounded_gradients(net, x, y[None])
    )
    emulation = mock.patch.object(EmpiricalRisk, "on_batches", in_half)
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
