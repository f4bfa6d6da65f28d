"""Whether the rounding of a GPU's tensor cores moves the risk of the default MLP.

    python experiments/precision.py

Every data set is fitted three times: in float32, with the kernel's half precision, and with the
portable path's TF32. Both roundings are emulated, so this runs on any device. Training is chaotic,
so one fit's risk moves by several per cent under any change of rounding; the ratio of mean risks
shows what rounding itself costs.
"""

import contextlib
import dataclasses
from typing import NamedTuple
from unittest import mock

import jax
import optax
import pandas as pd

import dare
from dare.core.data import Data
from dare.networks.fused.rounding import rounded_gradients
from dare.networks.steps import RELU_SQUARED
from dare.runtime import devices
from dare.training.empirical_risk import EmpiricalRisk

ADAM = optax.adam(optax.cosine_decay_schedule(3e-3, 4000))


class Case(NamedTuple):
    problem: dare.Holder
    n: int
    scale: float = 1.0
    own_optimiser: bool = False

    def __str__(self):
        problem = f"β={self.problem.beta}, d={self.problem.dim}, σ={self.problem.noise}"
        return f"{problem}, n={self.n}, y×{self.scale:g}" + ", Adam" * self.own_optimiser


CASES = [
    Case(dare.Holder(0.5, 1), 2**16),
    Case(dare.Holder(2, 1), 2**16),
    Case(dare.Holder(1, 2), 2**14),
    Case(dare.Holder(1, 2), 2**14, scale=1e4),
    Case(dare.Holder(2, 8, 2), 2**14),
    Case(dare.Holder(2, 1, noise=0.03), 2**14),
    Case(dare.Holder(2, 1, noise=0.001), 2**14),
    Case(dare.Holder(1.5, 2, noise=0.01), 2**12),
    Case(dare.Holder(3, 6, 1, noise=0.01), 2**12),
    Case(dare.Holder(2, 1, noise=0.001), 2**14, own_optimiser=True),
]
SEED, REPLICATES = 2031, 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled(dare.Holder):
    """The same data in other units."""

    scale: float = 1.0

    def draw(self, keys, n):
        draw = super().draw(keys, n)
        samples, test = (Data(x, self.scale * y) for x, y in (draw.samples, draw.test))
        return dataclasses.replace(draw, samples=samples, test=test)


def risks(problem, n, scale, own_optimiser):
    net = dare.MLP(backend="xla", **{"optimizer": ADAM, "steps": 4000} if own_optimiser else {})
    scaled = Scaled(**dataclasses.asdict(problem), scale=scale)
    table = dare.sweep(scaled, net, [n], REPLICATES, SEED, progress=False).table
    return table["risk"].where(table["status"] == "ok")


def all_risks(change):
    jax.clear_caches()
    with change:
        return [risks(*case) for case in CASES]


def on_batches(risk, in_float32=EmpiricalRisk.on_batches.fget):
    """The kernel's rounding, for the networks that the kernel would train."""
    if not risk.architecture.rounds:
        return in_float32(risk)
    return RELU_SQUARED._replace(gradient=lambda net, x, y, _: rounded_gradients(net, x, y[None]))


def precision():
    exact = all_risks(mock.patch.object(devices, "has_tensor_cores", lambda: False))
    emulations = {
        "TF32": contextlib.nullcontext(),
        "half precision": mock.patch.object(EmpiricalRisk, "on_batches", property(on_batches)),
    }
    for name, emulation in emulations.items():
        with mock.patch.object(devices, "has_tensor_cores", lambda: True):
            rounded = all_risks(emulation)
        for case, old, new in zip(CASES, exact, rounded, strict=True):
            ratio = new.mean(skipna=False) / old.mean(skipna=False)
            yield {
                "rounding": name,
                "case": str(case),
                "risk ratio": ratio,
                "standard error": (new - ratio * old).sem() / old.mean(),
            }


if __name__ == "__main__":
    print(pd.DataFrame(precision()).to_string(index=False, float_format="%.3f"))
