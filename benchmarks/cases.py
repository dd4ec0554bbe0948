"""For each family whose solves are timed: a sampler of θ, and η(θ) in float64."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import special

import infogeo_jax as ig


@dataclasses.dataclass(frozen=True)
class FamilyCase:
    """A family, a sampler of θ, and a float64 reference for η(θ)."""

    family: ig.Family
    sample_theta: Callable[[np.random.Generator, int], np.ndarray]
    compute_eta: Callable[[np.ndarray], np.ndarray]

    def sample_points(self, seed: int, count: int) -> np.ndarray:
        """Returns ``count`` values of θ in float64 that are exactly representable in float32."""
        return (
            self.sample_theta(np.random.default_rng(seed), count)
            .astype(np.float32)
            .astype(np.float64)
        )


def _sample_log_uniform(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Samples positive parameters log-uniformly from 0.1 to 100."""
    return 10 ** rng.uniform(-1, 2, shape)


def make_gamma_case() -> FamilyCase:
    """Returns the case for the gamma family."""
    return FamilyCase(
        ig.families.gamma(),
        lambda rng, count: _sample_log_uniform(rng, count, 2) * [1, -1],
        lambda t: np.stack(
            [special.digamma(t[..., 0]) - np.log(-t[..., 1]), -t[..., 0] / t[..., 1]], -1
        ),
    )


def make_dirichlet_case(dim: int) -> FamilyCase:
    """Returns the case for the Dirichlet family with ``dim`` concentrations."""
    return FamilyCase(
        ig.families.dirichlet(dim),
        lambda rng, count: _sample_log_uniform(rng, count, dim),
        lambda t: special.digamma(t) - special.digamma(t.sum(-1, keepdims=True)),
    )


def make_beta_case() -> FamilyCase:
    """Returns the case for the beta family, which reuses the Dirichlet reference."""
    return dataclasses.replace(make_dirichlet_case(2), family=ig.families.beta())
