"""Averages over a data set in extended precision, for data with a small relative spread."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.blocks import sum_blocks
from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.extended_precision import evaluate_extended
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.log_density import (
    build_extended_log_density,
    has_cancellation,
    recompute_where,
)
from infogeo_jax.core.observations import ObservationTerms, evaluate_statistics
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.moment_matching import MatchResult, MomentTarget

# The number of entries of t(x) that are held at once. Short blocks also keep a sum's error small.
_BLOCK_ENTRY_COUNT = 2**14


@dataclasses.dataclass(frozen=True)
class ExtendedAverages:
    """A weighted data set. Each average is of terms that are small after their cancellation.

    Attributes:
        family: The family that defines t and h.
        x: Observations, shape ``(n, *event_shape)``.
        probabilities: Normalized weights, shape ``(n,)``.
        means: The average of t(x) in float64, with its recentering.
    """

    family: Family
    x: Array
    probabilities: Array
    means: MomentTarget

    def _compute_average(self, function: ArrayFn) -> Array:
        """Averages ``function``, which may be NaN at observations of weight 0, as a constant."""

        def weigh_value(probability: Array, x: Array) -> Array:
            return jnp.where(probability > 0, probability * function(x), 0)

        def sum_block(probabilities: Array, x: Array) -> Array:
            return jax.vmap(weigh_value)(probabilities, x).sum(0)

        block_size = max(1, _BLOCK_ENTRY_COUNT // self.family.dim)
        return sum_blocks(sum_block, *lax.stop_gradient((self.probabilities, self.x)), block_size)

    def build_correction(self) -> Callable[[], Array]:
        """Returns a function that computes the exact average of t(x) minus ``means.values``."""

        def compute_deviation(x: Array) -> Array:
            centered_x = self.means.recentering.observation(x)
            return evaluate_statistics(self.family, centered_x) - self.means.values

        placeholder = jnp.zeros(self.family.event_shape, self.x.dtype)
        closure = lax.stop_gradient(convert_closure(compute_deviation, placeholder))
        return lambda: self._compute_average(lambda x: evaluate_extended(closure, x).high)

    def average_log_density(
        self, match: MatchResult, mean_log_h: Array, call: CallContext
    ) -> Array:
        """Computes the mean log density of the data under the member that ``match`` found."""
        theta = match.centered_theta
        log_density = build_extended_log_density(self.family, theta, self.means.recentering)
        psi = self.family.log_partition(theta)
        terms = ObservationTerms(self.means.values, mean_log_h, match.converged)
        return recompute_where(
            has_cancellation(theta, psi, terms, call.accuracy),
            dot(theta, terms.statistics) - psi + mean_log_h,
            lambda: self._compute_average(log_density),
        )
