"""Structured targets whose rate does not depend on d: compositions and additive models."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dare.core.checks import InputError
from dare.core.hints import Hints
from dare.problems.holder import check_smoothness
from dare.problems.regression import RegressionProblem
from dare.problems.series import Series, rough_levels, series_formula
from dare.theory import minimax_exponent


class Components(eqx.Module):
    """Rough functions side by side, each of a few coordinates: [n, inputs] to [n, outputs]."""

    functions: Series
    coordinates: Int[Array, "outputs active"]

    @staticmethod
    def draw(key: PRNGKeyArray, beta: float, coordinates: Array) -> "Components":
        levels = rough_levels(beta, coordinates.shape[1])
        return Components(
            jax.vmap(levels.draw)(jax.random.split(key, len(coordinates))), coordinates
        )

    @jax.jit
    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        return jax.vmap(lambda f, read: f(x[:, read]), out_axes=1)(self.functions, self.coordinates)


class Layered(eqx.Module):
    """Layers of components, with a smooth map into [0, 1] between them; the last is summed."""

    layers: tuple[Components, ...]

    def __call__(self, x: Float[Array, "n dim"]) -> Float[Array, " n"]:
        for layer in self.layers[:-1]:
            x = jax.nn.sigmoid(layer(x))
        last = self.layers[-1](x)
        return last.sum(axis=1) / math.sqrt(last.shape[1])


@dataclasses.dataclass(frozen=True)
class Composition(RegressionProblem):
    """g_q ∘ … ∘ g_0, where each component of layer i is βᵢ-smooth and reads tᵢ inputs.

    The theory is Schmidt-Hieber's φₙ = maxᵢ n^(−2β*ᵢ/(2β*ᵢ+tᵢ)), with β*ᵢ = βᵢ ∏_{l>i} min(β_l, 1).

    Attributes:
        betas: βᵢ, innermost first.
        active: tᵢ. Layer i has tᵢ₊₁ outputs, and the last has one.
        dim: The dimension d.

    Examples:
        >>> Composition(betas=(2, 0.5), active=(2, 1), dim=8).theory
        -0.5
    """

    kind = "composition"
    betas: tuple[float, ...] = (2.0, 1.0)
    active: tuple[int, ...] = (2, 1)
    dim: int = 4

    def check_settings(self) -> None:
        super().check_settings()
        for name in "betas", "active":
            if not isinstance(getattr(self, name), list | tuple):
                raise InputError(
                    f"{name} is {getattr(self, name)!r}; give a list, an entry per layer"
                )
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not 0 < len(self.betas) == len(self.active) <= 8:
            raise InputError("betas and active need one entry per layer, for 1 to 8 layers")
        for beta, active in zip(self.betas, self.active, strict=True):
            check_smoothness(beta, active)
        if self.active[0] > self.dim:
            raise InputError(
                f"active starts with {self.active[0]}; lower it to dim = {self.dim} or less"
            )

    @property
    def hints(self) -> Hints:
        """β* and t of the slowest layer."""
        layers = []
        for i, (beta, active) in enumerate(zip(self.betas, self.active, strict=True)):
            # A rough layer further out roughens everything inside it.
            effective_beta = beta * math.prod(min(outer, 1) for outer in self.betas[i + 1 :])
            layers.append(self.hints_for(effective_beta, min(active, self.dim)))
        return max(layers, key=lambda layer: minimax_exponent(layer.working_beta, layer.dim))

    @property
    def _metrics_have_their_rates(self) -> bool:
        # The theorem for compositions is about the squared error alone.
        return False

    def target_formula(self) -> list[str]:
        sentences = [
            "The target was h = g_q ∘ … ∘ g_0, with a sigmoid after each layer but the last. The "
            "components of a layer were independent, and read coordinates that were dealt at random."
        ]
        for i, (beta, active) in enumerate(zip(self.betas, self.active, strict=True)):
            sentences.append(f"Layer {i} had {(*self.active, 1)[i + 1]} components g_{i},c.")
            sentences += series_formula(f"g_{i},c", beta, active)
        return sentences

    def target(self, key: PRNGKeyArray) -> Layered:
        layers, inputs = [], self.dim
        for i, (beta, active) in enumerate(zip(self.betas, self.active, strict=True)):
            outputs = (*self.active, 1)[i + 1]
            for_coordinates, for_functions = jax.random.split(jax.random.fold_in(key, i))
            dealt = jnp.arange(outputs * active).reshape(outputs, active) % inputs
            coordinates = jax.random.permutation(for_coordinates, inputs)[dealt]
            layers.append(Components.draw(for_functions, beta, coordinates))
            inputs = outputs
        return Layered(tuple(layers))


@dataclasses.dataclass(frozen=True)
class Additive(RegressionProblem):
    """Σᵢ fᵢ(xᵢ)/√d with independent β-smooth fᵢ. The theory is −2β/(2β+1) for every d."""

    kind = "additive"
    beta: float = 1.0
    dim: int = 4

    def check_settings(self) -> None:
        super().check_settings()
        check_smoothness(self.beta, 1)

    @property
    def hints(self) -> Hints:
        return self.hints_for(self.beta, 1)

    def target_formula(self) -> list[str]:
        additive = f"The target was h(x) = Σᵢ fᵢ(xᵢ)/√{self.dim}, with independent fᵢ."
        return [additive, *series_formula("fᵢ", self.beta, 1)]

    def target(self, key: PRNGKeyArray) -> Layered:
        return Layered((Components.draw(key, self.beta, jnp.arange(self.dim)[:, None]),))
