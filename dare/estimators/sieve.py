"""A ReLU network with spread, frozen kinks and an exactly solved readout."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core import checks
from dare.core.data import Data, check_points
from dare.core.fit import Fit
from dare.core.hints import Hints
from dare.core.scaling import OfN
from dare.core.tracing import is_traced, is_transformed
from dare.estimators import lattice, ridge
from dare.estimators.base import Estimator
from dare.estimators.kinks import ROWS, Kinks
from dare.estimators.lattice import Lattice
from dare.runtime import devices

ANCHORS = 256
"""The first samples, whose range the kinks are spread over. Nested samples share them."""
SEGMENTS = 2**13, 2**17
"""The fewest and the most samples that are added to a Gram matrix at once."""
POINTS_AT_ONCE = 256
"""Their features stay in a core's cache while the model is evaluated."""
WIDEST_WITHOUT_LATTICE = 512
"""A wider layer costs more to solve than a lattice does, and fits no better."""
NOT_FINITE = "diverged", "the weights are not finite"
FAST_FLOAT64 = "7.0", "8.0", "9.0", "10.0"
"""The V100, A100, H100 and B200 have half their float32 speed in float64. Others have 1/32 or less."""
WORTH_A_GPU = 1.0
"""A shorter fit, in seconds on one core, would not repay the GPU's compilation for its shapes."""


class SieveModel(eqx.Module):
    """The fitted network, from [k, dim] to [k]. It computes in float64, except when it is traced."""

    kinks: Kinks
    readout: Any
    offset: Any
    lattice: Lattice | None = None

    def __call__(self, x: Any) -> Any:
        check_points(x, len(self.kinks.centre))
        if is_traced(self, x):
            with devices.full_precision():
                values = self.offset + self.kinks.in_jax(x) @ self.readout
                return values + (self.lattice(x, jnp) if self.lattice else 0)
        kinks = Kinks(*(np.asarray(array, np.float64) for array in self.kinks))
        # The features' last column passes any y through, which here adds the offset.
        readout = np.append(self.readout, np.float64(1))
        blocks = np.array_split(np.asarray(x), len(x) // POINTS_AT_ONCE + 1)
        values = [kinks(block, np.full(len(block), self.offset)) @ readout for block in blocks]
        fine = Lattice(*map(np.asarray, self.lattice))(np.asarray(x)) if self.lattice else 0
        return np.concatenate(values) + fine


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sieve(Estimator):
    """f(x) = a + bᵀx + Σⱼ cⱼ ReLU(wⱼᵀx − tⱼ), where only a, b and c are fitted, by ridge regression.

    The wⱼ and tⱼ are frozen, with the kinks wⱼᵀx = tⱼ spread evenly through the data. A sieve is
    a class of functions that grows with n, as this one's width does.

    Where that would need over 512 kinks and d ≤ 4, the hats of a `dare.estimators.lattice` take
    their place. Those are frozen ReLU networks too, and there can be far more of them.

    It has no optimisation error, so it shows what ReLU networks can do at best. It cannot learn
    a feature map g₀. The kinks take O(width²) memory and at most O(n · width² + width³) time, and
    the lattice about O(n) of both.

    Attributes:
        width: The number of kinks. By default a power of two that grows as n^(d/(2β+d)).
        penalty: The ridge penalty. By default `dare.estimators.ridge.solve` averages over penalties.
            Giving either setting turns the lattice off.
    """

    kind = "sieve"
    shares_sizes = True
    traceable = True
    linear: bool = dataclasses.field(default=True, compare=False)
    width: int | OfN | None = None
    penalty: float | OfN | None = None

    def check_settings(self) -> None:
        if self.width is not None:
            checks.whole("width", self.width, 1, checks.MAX_SIEVE_WIDTH)
        if self.penalty is not None:
            checks.real("penalty", self.penalty, 0)

    def methods_phrase(self) -> str:
        penalty = (
            "" if self.penalty is not None else ", averaged over penalties by marginal likelihood"
        )
        return (
            f"{super().methods_phrase()}: f(x) = a + bᵀx + Σⱼ cⱼ ReLU(wⱼᵀx − tⱼ), with frozen kinks spread "
            f"evenly through the data, and a, b and c fitted by ridge regression{penalty}"
        )

    def _width_alone(self, n: int, hints: Hints) -> int:
        """The number of kinks at sample size n, if there is no lattice."""
        # Random kinks approximate a smooth target well only when there are many to spare.
        spare = 4 * min(max(hints.working_beta, 1), 2) ** 2
        wanted = 2 ** math.ceil(math.log2(spare * hints.parameters(n)) - 1e-9)
        return self.width or min(max(wanted, 128), 2048 if n <= 2**16 else 4096)

    def sizes_at(self, n: int, dim: int, hints: Hints) -> tuple[int, int]:
        """The number of kinks at sample size n, and the lattice's nodes per axis, or 0 for none."""
        width = self._width_alone(n, hints)
        is_default = self.width is None and self.penalty is None
        # A lattice would spend most of its nodes away from a manifold, or on idle directions.
        suits = hints.dim == dim <= lattice.MOST_AXES
        if is_default and suits and width > WIDEST_WITHOUT_LATTICE:
            return 0, lattice.nodes_per_axis(n, dim)
        return width, 0

    def columns(self, n: int, dim: int, hints: Hints) -> dict[str, Any]:
        width, nodes = self.sizes_at(n, dim, hints)
        return super().columns(n, dim, hints) | {"width": width, "lattice_nodes": nodes**dim}

    def estimate(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        if is_transformed(key, data):
            return self._by_callback(key, data, hints)
        return next(self.estimate_each([key], [data], hints))

    def _by_callback(self, key: PRNGKeyArray, data: Data, hints: Hints) -> Fit:
        """Under `jit` and `vmap` the solve still needs float64, so it is handed back to NumPy."""
        n, dim = data.x.shape
        width, nodes = self.sizes_at(n, dim, hints)

        def floats(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.result_type(float))

        kinks = Kinks(floats(dim), floats(dim), floats(1 + dim, width))  # type: ignore[arg-type]
        fine = Lattice(floats(dim, lattice.PIECES + 1), floats(*[nodes] * dim)) if nodes else None
        shapes = Fit(
            SieveModel(kinks, floats(1 + dim + width), floats(), fine),
            {"train_loss": floats(), "degrees_of_freedom": floats()},
            {NOT_FINITE: jax.ShapeDtypeStruct((), bool)},
        )

        def solve(seed: Any, x: Any, y: Any) -> Fit:
            data = Data(np.asarray(x), np.asarray(y))
            fit = next(self._solve_each([np.asarray(seed)], [data], hints, may_use_gpu=False))
            return jax.tree.map(lambda leaf, shape: np.asarray(leaf, shape.dtype), fit, shapes)

        seed = jax.random.key_data(key)
        return jax.pure_callback(solve, shapes, seed, *data, vmap_method="sequential")

    def estimate_each(
        self, keys: Sequence[PRNGKeyArray], datas: Sequence[Data], hints: Hints
    ) -> Iterator[Fit]:
        seeds = [np.asarray(jax.random.key_data(key)) for key in keys]
        return self._solve_each(seeds, datas, hints, may_use_gpu=True)

    def _solve_each(
        self, seeds: Sequence[np.ndarray], datas: Sequence[Data], hints: Hints, *, may_use_gpu: bool
    ) -> Iterator[Fit]:
        """Nested samples with one width share a Gram matrix, summed in the same order always."""
        # The features' eigenvalues fall as k^−(d+3)/d, and a β-smooth target's as k^−(2β+d)/d.
        power = hints.beta and (2 * hints.beta + hints.dim) / (hints.dim + 3)
        shared_by = None
        for seed, (x, y) in zip(seeds, datas, strict=True):
            n, dim = x.shape
            width, nodes = self.sizes_at(n, dim, hints)
            xp = jnp if may_use_gpu and self.device_memory(n, dim, hints) else np
            if shared_by != (width, min(n, ANCHORS), xp):
                shared_by = width, min(n, ANCHORS), xp
                kinks = Kinks.spread(seed, x[:ANCHORS], width)
                offset = np.mean(y[:ANCHORS], dtype=np.float64)
                gram, seen = 0.0, 0
            y = np.asarray(y, np.float64) - offset
            # With hundreds of inputs, an unpenalised linear term could fit the noise exactly.
            unpenalised = 1 + dim if dim <= checks.MAX_DIM else 1
            with jax.enable_x64(True):
                while (stop := seen + int(np.clip(seen, *SEGMENTS))) <= n:
                    gram = gram + kinks.gram(x[seen:stop], y[seen:stop], xp)
                    seen = stop
                whole = np.asarray(gram + kinks.gram(x[seen:], y[seen:], xp))
                readout = ridge.solve(
                    whole, n, unpenalised, penalty=self.penalty, power=power, xp=xp
                )
            model = SieveModel(kinks, readout.weights, np.asarray(offset))
            freedom, loss = readout.degrees_of_freedom, readout.train_loss
            if nodes:
                residuals = y + offset - model(x)
                fine, its_freedom, loss = lattice.fit_lattice(np.asarray(x), residuals, freedom)
                # The lattice can fit the plane too, so their degrees of freedom do not add up.
                model, freedom = dataclasses.replace(model, lattice=fine), max(freedom, its_freedom)
            faults = {NOT_FINITE: ~(np.isfinite(readout.weights).all() & np.isfinite(loss))}
            yield Fit(model, {"train_loss": loss, "degrees_of_freedom": freedom}, faults)

    def cost(self, n: int, dim: int, hints: Hints) -> float:
        width, nodes = self.sizes_at(n, dim, hints)
        kinks = 2e-11 * n * width**2 + 2e-10 * width**3 + 4e-9 * (n + 8192) * width
        return 0.01 + kinks + 1e-5 * nodes**dim

    def memory(self, n: int, dim: int, hints: Hints) -> float:
        width, nodes = self.sizes_at(n, dim, hints)
        columns = width + dim
        # Finding each sample's simplex takes about eight arrays of d + 1 float64 numbers.
        fine = 64.0 * n * (dim + 1) if nodes else 0
        return super().memory(n, dim, hints) + 8.0 * columns * (7 * columns + 3 * ROWS) + fine

    def device_memory(self, n: int, dim: int, hints: Hints) -> float:
        # The CPU keeps all other fits. It skips most of the products, and runs a fit on each core.
        suits = (
            devices.hardware().capability in FAST_FLOAT64 and not self.sizes_at(n, dim, hints)[1]
        )
        is_long = self.cost(n, dim, hints) > WORTH_A_GPU
        return self.memory(n, dim, hints) if suits and is_long else 0.0

    def doubled(self, n: int, hints: Hints) -> dict[str, Self]:
        width = 2 * self._width_alone(n, hints)
        return {"width": dataclasses.replace(self, width=min(width, checks.MAX_SIEVE_WIDTH))}
