"""The Ising model on a small graph."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from infogeo_jax import special
from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.core.weights import mark_constant
from infogeo_jax.families._common import mask_outside_support
from infogeo_jax.numerics.random import sample_index, sample_uniform

# ψ sums over all 2ⁿ states, and 2²⁴ logits take 128 MiB in float64.
_MAX_NODES = 24


def ising(edges: ArrayInput, num_nodes: int | None = None) -> Family:
    """Returns the Ising family on a graph with n ≤ 24 nodes and m edges.

    ψ is an exact sum over all 2ⁿ states.

    - Support: vectors of n spins, each −1 or +1.
    - Sufficient statistics: t(x) is the n spins, then the product of the two spins of each edge, in
      the order of ``edges``.
    - Natural parameters: θ is ``field``, then ``coupling``.
    - Domain: any finite θ.
    - Standard parameters: ``field``, shape ``(n,)``, and ``coupling``, shape ``(m,)``.

    Args:
        edges: Pairs of node indices, shape ``(m, 2)``. They must be concrete, and m may be 0.
        num_nodes: The number of nodes n. By default it is the largest index in ``edges`` plus 1.

    Returns:
        A ``Family`` of dimension n + m with observations of shape ``(n,)``. Its ``from_params``
        returns NaN where a parameter is not finite.

    Raises:
        ValueError: If ``edges`` is not an array of pairs of non-negative integers, if ``num_nodes``
            is not an integer greater than every index, or if n exceeds 24.

    Examples:
        >>> print(ig.families.ising([(0, 1)]).from_params(field=[1.0, 2.0], coupling=[3.0]))
        [1. 2. 3.]
    """
    pairs = np.asarray(edges).reshape(-1, 2) if np.size(edges) == 0 else np.asarray(edges)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or (pairs % 1).any() or (pairs < 0).any():
        raise ValueError(f"`edges` must be pairs of indices, of shape (m, 2), but is {edges!r}.")
    min_nodes = int(pairs.max(initial=0)) + 1
    n = min_nodes if num_nodes is None else validate_integer(num_nodes, "num_nodes", min_nodes)
    if n > _MAX_NODES:
        raise ValueError(
            f"The 2^{n} states of {n} spins are too many to enumerate: the limit is {_MAX_NODES} "
            "spins. For more, project with `ig.ExpectedLogDensity` onto independent spins."
        )
    pairs = mark_constant(pairs.astype(np.int32))
    return Family(
        Partial(_compute_log_partition, pairs),
        reference=np.zeros(n + len(pairs)),
        sufficient_statistics=Partial(_compute_statistics, pairs),
        log_base_measure=_compute_log_base_measure,
        event_shape=(n,),
        sampler=Partial(_sample_observation, pairs),
        from_params=_convert_from_params,
        to_params=Partial(_convert_to_params, pairs),
        param_shapes={"field": (n,), "coupling": (len(pairs),)},
        name=f"ising({n} nodes, {len(pairs)} edges)",
        check_reference=False,
    )


def _decode_spins(state: Array, n: int, dtype: DTypeLike) -> Array:
    """Returns spins of shape ``(..., n)``, where spin i is +1 if bit i of ``state`` is set."""
    bit_indices = jnp.arange(n).reshape(*[1] * state.ndim, n)
    bits = (state[..., None] >> bit_indices) & 1
    return (2 * bits - 1).astype(dtype)


def _compute_state_logits(edges: Array, theta: Array) -> Array:
    """Computes θ·t(s) for all 2ⁿ states, in the order of ``_decode_spins``.

    The spins are split into those of the high and the low bits. The terms between the halves are
    then a product of matrices with about 2^(n/2) rows, and the table of all states is not formed.
    """
    standard_params = _convert_to_params(edges, theta)
    field = standard_params["field"]
    n = field.size
    endpoints = jax.nn.one_hot(edges.T, n, dtype=theta.dtype)
    coupling_matrix = endpoints[0].T @ (standard_params["coupling"][:, None] * endpoints[1])

    low_bit_count = n // 2
    is_low_bit = np.arange(n) < low_bit_count
    high_states = jnp.arange(2 ** (n - low_bit_count)) << low_bit_count
    low_states = jnp.arange(2**low_bit_count)
    # In each half, the spins of the other half are 0.
    high_spins = _decode_spins(high_states, n, theta.dtype) * ~is_low_bit[None]
    low_spins = _decode_spins(low_states, n, theta.dtype) * is_low_bit[None]

    def sum_terms_within_half(spins: Array) -> Array:
        return spins @ field + (spins @ coupling_matrix * spins).sum(axis=1)

    high_terms = sum_terms_within_half(high_spins)
    low_terms = sum_terms_within_half(low_spins)
    cross_terms = high_spins @ (coupling_matrix + coupling_matrix.T) @ low_spins.T
    return (high_terms[:, None] + low_terms[None] + cross_terms).ravel()


def _compute_log_partition(edges: Array, theta: Array) -> Array:
    return special.logsumexp(_compute_state_logits(edges, theta))


def _compute_statistics(edges: Array, spins: Array) -> Array:
    return jnp.concatenate([spins, spins[edges[:, 0]] * spins[edges[:, 1]]])


def _compute_log_base_measure(spins: Array) -> Array:
    return mask_outside_support((jnp.abs(spins) == 1).all())


def _sample_observation(edges: Array, key: PRNGKey, theta: Array) -> Array:
    probabilities = jax.nn.softmax(_compute_state_logits(edges, theta))
    state = sample_index(sample_uniform(key, theta.dtype), probabilities)
    return _decode_spins(state, theta.size - len(edges), theta.dtype)


def _convert_from_params(field: Array, coupling: Array) -> Array:
    return jnp.concatenate([field, coupling])


def _convert_to_params(edges: Array, theta: Array) -> dict[str, Array]:
    field, coupling = jnp.split(theta, [theta.size - len(edges)])
    return {"field": field, "coupling": coupling}
