"""Theorem 1 as a number: the family of bumps that is hardest at each n, and its Bayes risk."""

import dataclasses
import functools

import numpy as np
from jaxtyping import PRNGKeyArray

from dare.core.checks import InputError
from dare.core.hints import Hints
from dare.problems.holder import check_smoothness
from dare.problems.regression import RegressionProblem
from dare.problems.series import Levels, Series


def sign_error(energy: np.ndarray) -> np.ndarray:
    """The least mean squared error for a random sign ε from √energy · ε + N(0, 1).

    The posterior mean of ε is a tanh, so the error is 1 − E tanh(energy + √energy · Z).
    """
    # The normal density is below 10⁻²¹ beyond ±10, and this grid resolves the tanh.
    z = np.linspace(-10, 10, 801)
    density = np.exp(-(z**2) / 2)
    errors = 1 - np.tanh(energy[:, None] + np.outer(np.sqrt(energy), z))
    return errors @ density / density.sum()


@functools.cache
def _as_exponentials() -> tuple[np.ndarray, np.ndarray]:
    """Rates and weights with sign_error(ρ) = Σ weight · exp(−rate · ρ), to about 1e-6."""
    energy = np.linspace(0, 8, 400) ** 2
    # The error falls like exp(−ρ/2) for large ρ, so no slower rate is needed.
    rates = np.geomspace(0.5, 40, 14)
    exponentials = np.exp(-np.outer(energy, rates))
    return rates, np.linalg.lstsq(exponentials, sign_error(energy))[0]


@dataclasses.dataclass(frozen=True)
class LeastFavourable(RegressionProblem):
    """A bump with a random sign in each of m^d cells, as high as C^β(K) allows.

    At each n, m maximises the Bayes risk. No estimator's mean risk is below `floor(n)`, so no
    estimator's worst case over C^β(K) is either. With a small K, m stays at 1 or 2 and the floor
    moves in visible steps; the default K lets it follow the rate.

    Attributes:
        beta: The smoothness β.
        dim: The dimension d.
        radius: The radius K. By default, that of a bump of unit mean square on the whole cube.
    """

    kind = "least-favourable"
    beta: float = 1.0
    dim: int = 2
    radius: float | None = None

    def check_settings(self) -> None:
        super().check_settings()
        check_smoothness(self.beta, self.dim, self.radius)
        if self.design != "uniform" or self.errors != "gaussian" or self.response or not self.noise:
            raise InputError("the floor needs a uniform design and Gaussian noise above zero")

    @property
    def nested(self) -> bool:
        return False

    def benchmarks(self, n: int) -> dict[str, float]:
        return {"floor": self.floor(n)} if self.has_the_targets_of(LeastFavourable) else {}

    @property
    def hints(self) -> Hints:
        return Hints(self.beta, self.dim)

    def _levels(self, cells: int) -> Levels:
        unit = Levels.of(self.beta, self.dim, np.ones(1), np.ones(1), None)
        return Levels.of(
            self.beta, self.dim, np.full(1, float(cells)), np.ones(1), self.radius or unit.norm
        )

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def levels(self, n: int) -> Levels:
        """The family at sample size n: the m at which the signs are just too weak to detect."""
        signal_to_noise = n * self._levels(1).heights[0] ** 2 / self.noise**2
        # At this m a cell's samples have an energy of one, and the worst m lies near it.
        guess = signal_to_noise ** (1 / (2 * self.beta + self.dim))
        cells = np.unique(np.geomspace(guess / 3, guess * 3, 60).clip(1, 2**16).round())
        candidates = [self._levels(m) for m in cells]
        squared_heights = np.array([levels.heights[0] ** 2 for levels in candidates])
        energies = n * squared_heights / cells**self.dim / self.noise**2
        risks = squared_heights * sign_error(energies)
        return candidates[np.argmax(risks)]

    def target(self, key: PRNGKeyArray, n: int = 1024) -> Series:
        """A target of the family at sample size n."""
        return self.levels(n).draw(key, jitter=False)

    def target_formula(self) -> list[str]:
        one = self._levels(1)
        return [
            "At each n, each replicate drew h(x) = a Σₖ εₖ ψ(mx − k), with independent signs εₖ, the "
            "largest a for which dare's bound on the C^β norm is K, and the whole number m that "
            "maximises the Bayes risk.",
            f"Here β = {self.beta:g}, K = {one.norm:.5g} and {one.bump.formula()}.",
        ]

    def target_at(self, key: PRNGKeyArray, n: int) -> Series:
        return self.target(key, n)

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def floor(self, n: int) -> float:
        """The Bayes risk h² · E sign_error(ρ), where ρ = h² Σᵢ ψ(Xᵢ)²/σ² over one cell's samples.

        The cells decouple. With sign_error as a sum of exponentials, the expectation over the
        design factorises over the n samples, and leaves one integral over a cell.
        """
        from scipy.stats import qmc

        levels = self.levels(n)
        squared_height = levels.heights[0] ** 2
        cell_volume = levels.scales[0] ** -self.dim

        # These are the energies that one sample adds to its cell, by where in the cell it falls.
        points = qmc.Sobol(self.dim, seed=0).random_base2(16)
        energies = np.prod(levels.bump.profile(points) ** 2, axis=1)
        energies *= squared_height / self.noise**2 / energies.mean()

        # For each rate, E exp(−rate · ρ) is one sample's factor to the power n.
        rates, weights = _as_exponentials()
        factor_minus_one = cell_volume * np.expm1(-np.outer(rates, energies)).mean(axis=1)
        return float(squared_height * weights @ np.exp(n * np.log1p(factor_minus_one)))
