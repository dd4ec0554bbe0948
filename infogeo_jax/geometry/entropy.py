"""The entropy of a member of a family."""

from jax import Array

from infogeo_jax.core.context import CallContext
from infogeo_jax.core.entropies import compute_member_entropy
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.geometry.factored import FactoredPoints


@pointwise(theta="point")
def entropy(family: Family, theta: Array, *, call: CallContext) -> Array:
    """Computes the entropy −E[log p] = ψ(θ) − θ·η − E[log h], including the base measure h.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.

    Returns:
        The entropy in nats, shape ``(...)``. It is NaN where ``theta`` is outside the domain, or
        where E[log h] needs a sum or an integral that does not converge.

    Raises:
        ValueError: If the base measure is not constant, and the family has neither
            ``expected_log_base_measure`` nor ``support``.

    Examples:
        >>> print(f"{ig.entropy(ig.families.gamma(), [1e8, -1.0]):.4f}")
        10.6293
    """
    if (factored := FactoredPoints.from_call(family, call)) and factored.has_entropy:
        return factored.compute_entropy("theta")
    return call.mask_result(compute_member_entropy(family, theta))
