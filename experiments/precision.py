"""Whether the rounding of a GPU's tensor cores moves the risk of the default MLP.

    python experiments/precision.py

Every data set is fitted three times: in float32, with the kernel's half precision, and with the
portable path's TF32. Both roundings are emulated, so this runs on any device. Training is chaotic,
so one fit's risk moves by several per cent under any change of rounding; the ratio of mean risks
must be 1 within its error.
"""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dare
from dare.core.data import Data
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
    (dare.Holder(2, 1, noise=0.001), 2**14, 1),
    (dare.Holder(1.5, 2, noise=0.01), 2**12, 1),
    (dare.Holder(2, 8, 2), 2**14, 1),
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
    table = dare.sweep(scaled, dare.MLP(backend="xla"), [n], REPLICATES, SEED, progress=False).table
    return table["risk"].where(table["status"] == "ok")


def all_risks(change):
    jax.clear_caches()
    with change:
        return [risks(*case) for case in CASES]


def in_tf32(a, b):
    """Drops the last 13 bits of each factor. Tensor cores do that, or round, which is better."""

    def cut(array):
        return (array.view(jnp.uint32) & np.uint32(0xFFFFE000)).view(jnp.float32)

    return jnp.matmul(cut(a), cut(b))


def precision():
    in_half = RELU_SQUARED._replace(
        gradient=lambda net, x, y, _: rounded_gradients(net, x, y[None])
    )
    exact = all_risks(mock.patch.object(devices, "on_tensor_cores", jnp.matmul))
    emulations = {
        "half precision": mock.patch.object(EmpiricalRisk, "on_batches", in_half),
        "TF32": mock.patch.object(devices, "on_tensor_cores", in_tf32),
    }
    for name, emulation in emulations.items():
        for (problem, n, scale), old, new in zip(CASES, exact, all_risks(emulation), strict=True):
            ratio = new.mean(skipna=False) / old.mean(skipna=False)
            yield {
                "rounding": name,
                "case": f"β={problem.beta}, d={problem.dim}, σ={problem.noise}, n={n}, y×{scale:g}",
                "risk ratio": ratio,
                "standard error": (new - ratio * old).sem() / old.mean(),
            }


if __name__ == "__main__":
    print(pd.DataFrame(precision()).to_string(index=False, float_format="%.3f"))
