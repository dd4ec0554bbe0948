"""Product families, whose observations consist of independent parts."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.types import AnyArray, ArrayFn, Numeric, PRNGKey, PyTree, Shape
from infogeo_jax.core import domain, observations, parameters
from infogeo_jax.core.entropies import attach_entropy_rule, compute_part_entropy
from infogeo_jax.core.expectations import (
    can_sample,
    compute_expected_log_base_measure,
    sample_observation,
)
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.validation import check_family, validate_integer
from infogeo_jax.numerics.reductions import sum_vector


class _ProductSettings(NamedTuple):
    """The arguments of ``Family`` that ``product`` and ``independent`` derive in the same way."""

    reference: AnyArray
    compute_dtype: np.dtype
    boundary: tuple[np.ndarray, np.ndarray] | None


def _combine_settings(families: Sequence[Family], copy_count: int) -> _ProductSettings:
    """Checks ``families`` and returns the settings of ``copy_count`` copies of their product."""
    for family in families:
        check_family(family)
    references = [family.reference for family in families]
    # NumPy keeps concrete references in float64 when x64 is disabled.
    xp: ModuleType = np if all(isinstance(x, np.ndarray) for x in references) else jnp
    part_limits = [domain.get_statistic_limits(family, float) for family in families]
    limits = np.tile(np.concatenate(part_limits, axis=1), copy_count)
    return _ProductSettings(
        reference=xp.tile(xp.concatenate(references), copy_count),
        compute_dtype=np.result_type(*(family.compute_dtype for family in families)),
        boundary=(limits[0], limits[1]) if np.isfinite(limits).any() else None,
    )


def _guess_part_theta(family: Family, eta: Array) -> Array:
    """Returns the initial guess of ``family``, or its reference point if it has no ``guess``."""
    return family.reference if family.guess is None else jnp.asarray(family.guess(eta))


def product(*families: Family) -> Family:
    """Returns the family of independent parts, one from each of ``families``.

    - Support: the observations of the parts, flattened and concatenated.
    - Sufficient statistics and natural parameters: those of the parts, concatenated.
    - Domain: each block of θ must be in the domain of its part, and may hold that part's masks.
    - Standard parameters: ``parts``, a list with one dict of standard parameters for each part.

    Args:
        *families: The families of the parts, at least one.

    Returns:
        A ``Family`` whose dimension is the sum of the parts' dimensions, with vector observations.
        It has sufficient statistics, a sampler or standard parameters only if every part does. Its
        ``from_params`` returns NaN where the parameters of any part are invalid.

    Raises:
        TypeError: If an argument is not a ``Family``.
        ValueError: If there are no arguments.

    Examples:
        >>> family = ig.product(ig.families.poisson(), ig.families.exponential())
        >>> print(family.from_params(parts=[{"rate": 1.0}, {"rate": 2.0}]))
        [ 0. -2.]
    """
    if not families:
        raise ValueError("`product` needs at least one family.")
    settings = _combine_settings(families, copy_count=1)

    def bind_if_all(hook_name: str, function: Callable[..., PyTree]) -> Partial | None:
        has_hook = all(family.has_hook(hook_name) for family in families)
        return Partial(function, families) if has_hook else None

    def bind_if_any(hook_name: str, function: Callable[..., PyTree]) -> Partial | None:
        """Binds a hook that has a default for the parts that lack it."""
        has_hook = any(family.has_hook(hook_name) for family in families)
        return Partial(function, families) if has_hook else None

    has_sampler = all(can_sample(family) for family in families)
    return Family(
        Partial(_compute_product_log_partition, families),
        reference=settings.reference,
        sufficient_statistics=bind_if_all("sufficient_statistics", _compute_product_statistics),
        log_base_measure=bind_if_any("log_base_measure", _compute_product_log_base_measure),
        event_shape=(sum(math.prod(family.event_shape) for family in families),),
        sampler=Partial(_sample_product_observation, families) if has_sampler else None,
        from_params=bind_if_all("from_params", _convert_from_product_params),
        to_params=bind_if_all("to_params", _convert_to_product_params),
        guess=bind_if_any("guess", _guess_product_theta),
        compute_dtype=settings.compute_dtype,
        boundary=settings.boundary,
        recenter=bind_if_any("recenter", _build_product_recentering),
        expected_log_base_measure=Partial(_compute_product_expected_log_base_measure, families),
        param_shapes={"parts": [parameters.get_param_shapes(family) for family in families]},
        name=f"product({', '.join(family.name for family in families)})",
        check_reference=False,
    )


def _split_coordinates(families: Sequence[Family], coordinates: Array) -> list[Array]:
    """Splits the product's θ or η into one block for each family."""
    ends = np.cumsum([family.dim for family in families]).tolist()
    return [coordinates[end - family.dim : end] for family, end in zip(families, ends, strict=True)]


def _split_observation(families: Sequence[Family], x: Array) -> list[Array]:
    """Splits the product's observation into one of each family's ``event_shape``."""
    shapes = [family.event_shape for family in families]
    blocks = jnp.split(x, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [block.reshape(shape) for block, shape in zip(blocks, shapes, strict=True)]


def _concatenate_flattened(blocks: Iterable[Array]) -> Array:
    return jnp.concatenate([jnp.asarray(block).ravel() for block in blocks])


def _compute_product_log_partition(families: Sequence[Family], theta: Array) -> Numeric:
    pairs = zip(families, _split_coordinates(families, theta), strict=True)
    return sum(family.log_partition(block) for family, block in pairs)


def _compute_product_statistics(families: Sequence[Family], x: Array) -> Array:
    blocks = _split_observation(families, x)
    return _concatenate_flattened(map(observations.evaluate_statistics, families, blocks))


def _compute_product_log_base_measure(families: Sequence[Family], x: Array) -> Array:
    terms = map(observations.evaluate_log_base_measure, families, _split_observation(families, x))
    return _concatenate_flattened(terms).sum()


def _compute_product_entropy(families: Sequence[Family], theta: Array) -> Array:
    terms = map(compute_part_entropy, families, _split_coordinates(families, theta))
    return _concatenate_flattened(terms).sum()


@attach_entropy_rule(_compute_product_entropy)
def _compute_product_expected_log_base_measure(
    families: Sequence[Family], theta: Array, eta: Array
) -> Array:
    terms = map(compute_expected_log_base_measure, families, _split_coordinates(families, theta))
    return _concatenate_flattened(terms).sum()


def _sample_product_observation(families: Sequence[Family], key: PRNGKey, theta: Array) -> Array:
    keys = jax.random.split(key, len(families))
    blocks = _split_coordinates(families, theta)
    return _concatenate_flattened(map(sample_observation, families, keys, blocks))


def _convert_from_product_params(
    families: Sequence[Family], *, parts: Sequence[Mapping[str, PyTree]]
) -> Array:
    return _concatenate_flattened(
        family.get_required_hook("from_params")(**standard_params)
        for family, standard_params in zip(families, parts, strict=True)
    )


def _convert_to_product_params(families: Sequence[Family], theta: Array) -> dict[str, PyTree]:
    pairs = zip(families, _split_coordinates(families, theta), strict=True)
    return {"parts": [family.get_required_hook("to_params")(block) for family, block in pairs]}


def _guess_product_theta(families: Sequence[Family], eta: Array) -> Array:
    blocks = _split_coordinates(families, eta)
    return _concatenate_flattened(map(_guess_part_theta, families, blocks))


def _build_product_recentering(families: Sequence[Family], eta: Array) -> Recentering:
    """Applies the recentering of each part to its own block."""
    pairs = zip(families, _split_coordinates(families, eta), strict=True)
    recenterings = [family.get_recentering(block) for family, block in pairs]

    def build_blockwise_map(
        part_maps: Sequence[ArrayFn], split_array: Callable[[Sequence[Family], Array], list[Array]]
    ) -> ArrayFn:
        return lambda x: _concatenate_flattened(
            part_map(block)
            for part_map, block in zip(part_maps, split_array(families, x), strict=True)
        )

    return Recentering(
        observation=build_blockwise_map([r.observation for r in recenterings], _split_observation),
        forward=build_blockwise_map([r.forward for r in recenterings], _split_coordinates),
        backward=build_blockwise_map([r.backward for r in recenterings], _split_coordinates),
        log_jacobian=sum(r.log_jacobian for r in recenterings),
    )


def independent(family: Family, n: int) -> Family:
    """Returns the family of ``n`` independent members of ``family``, each with its own θ.

    Unlike ``product``, it vectorizes over the copies, so ψ is traced once.

    - Support: ``n`` observations of ``family``, stacked on a new first axis.
    - Sufficient statistics and natural parameters: those of the copies, concatenated.
    - Domain: each block of θ must be in the domain of ``family``, and may hold its masks.
    - Standard parameters: those of ``family``, each with a new first axis of length ``n``.

    Args:
        family: The family of one copy, of dimension d.
        n: The number of copies, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension n d with observations of shape ``(n, *family.event_shape)``. Its
        ``from_params`` returns NaN where the parameters of any copy are invalid.

    Raises:
        TypeError: If ``family`` is not a ``Family``.
        ValueError: If ``n`` is not an integer of at least 1.

    Examples:
        >>> family = ig.independent(ig.families.normal(), 2)
        >>> print(family.from_params(loc=[1.0, 2.0], scale=1.0))
        [ 1.  -0.5  2.  -0.5]
    """
    n = validate_integer(n, "n")
    settings = _combine_settings([family], copy_count=n)
    param_shapes = jax.tree.map(
        lambda shape: (n, *shape),
        parameters.get_param_shapes(family),
        is_leaf=lambda x: type(x) is tuple,
    )

    def bind_hook(hook_name: str, function: Callable[..., PyTree]) -> Partial | None:
        return Partial(function, family) if family.has_hook(hook_name) else None

    return Family(
        Partial(_compute_independent_log_partition, family),
        reference=settings.reference,
        sufficient_statistics=bind_hook("sufficient_statistics", _compute_independent_statistics),
        log_base_measure=bind_hook("log_base_measure", _compute_independent_log_base_measure),
        event_shape=(n, *family.event_shape),
        sampler=Partial(_sample_independent_observation, family) if can_sample(family) else None,
        from_params=bind_hook("from_params", _convert_from_independent_params),
        to_params=bind_hook("to_params", _convert_to_independent_params),
        guess=bind_hook("guess", _guess_independent_theta),
        compute_dtype=settings.compute_dtype,
        boundary=settings.boundary,
        recenter=bind_hook("recenter", _build_independent_recentering),
        expected_log_base_measure=Partial(_compute_independent_expected_log_base_measure, family),
        param_shapes=param_shapes or None,
        known={"family": family},
        name=f"independent({family.name}, {n})",
        check_reference=False,
    )


def _compute_independent_log_partition(family: Family, theta: Array) -> Array:
    return sum_vector(jax.vmap(family.log_partition)(theta.reshape(-1, family.dim)))


def _compute_independent_statistics(family: Family, x: Array) -> Array:
    return jax.vmap(Partial(observations.evaluate_statistics, family))(x).ravel()


def _compute_independent_log_base_measure(family: Family, x: Array) -> Array:
    return jax.vmap(Partial(observations.evaluate_log_base_measure, family))(x).sum()


def _compute_independent_entropy(family: Family, theta: Array) -> Array:
    thetas = theta.reshape(-1, family.dim)
    return sum_vector(jax.vmap(Partial(compute_part_entropy, family))(thetas))


@attach_entropy_rule(_compute_independent_entropy)
def _compute_independent_expected_log_base_measure(
    family: Family, theta: Array, eta: Array
) -> Array:
    thetas = theta.reshape(-1, family.dim)
    return jax.vmap(Partial(compute_expected_log_base_measure, family))(thetas).sum()


def _sample_independent_observation(family: Family, key: PRNGKey, theta: Array) -> Array:
    thetas = theta.reshape(-1, family.dim)
    keys = jax.random.split(key, len(thetas))
    return jax.vmap(Partial(sample_observation, family))(keys, thetas)


def _convert_from_independent_params(family: Family, **standard_params: PyTree) -> Array:
    def convert_copy(copy_params: Mapping[str, PyTree]) -> Array:
        return jnp.asarray(family.get_required_hook("from_params")(**copy_params))

    return jax.vmap(convert_copy)(standard_params).ravel()


def _convert_to_independent_params(family: Family, theta: Array) -> Mapping[str, PyTree]:
    return jax.vmap(family.get_required_hook("to_params"))(theta.reshape(-1, family.dim))


def _guess_independent_theta(family: Family, eta: Array) -> Array:
    return jax.vmap(Partial(_guess_part_theta, family))(eta.reshape(-1, family.dim)).ravel()


def _build_independent_recentering(family: Family, eta: Array) -> Recentering:
    """Applies the recentering of ``family`` to each copy.

    ``vmap`` cannot return the functions of a ``Recentering``, so each map rebuilds it for its copy.
    """

    def build_vectorized_map(
        select_map: Callable[[Recentering], ArrayFn], copy_shape: Shape
    ) -> ArrayFn:
        def map_copy(copy_eta: Array, x: Array) -> Array:
            return select_map(family.get_recentering(copy_eta))(x)

        def map_copies(x: Array) -> Array:
            mapped = jax.vmap(map_copy)(eta.reshape(-1, family.dim), x.reshape(-1, *copy_shape))
            return mapped.reshape(x.shape)

        return map_copies

    def compute_log_jacobian(copy_eta: Array) -> Numeric:
        return family.get_recentering(copy_eta).log_jacobian

    log_jacobians = jax.vmap(compute_log_jacobian)(eta.reshape(-1, family.dim))
    return Recentering(
        observation=build_vectorized_map(lambda r: r.observation, family.event_shape),
        forward=build_vectorized_map(lambda r: r.forward, (family.dim,)),
        backward=build_vectorized_map(lambda r: r.backward, (family.dim,)),
        log_jacobian=jnp.sum(log_jacobians),
    )
