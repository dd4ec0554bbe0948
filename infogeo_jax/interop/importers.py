"""Conversion from a NumPyro or distrax distribution to a family and its natural parameters.

Distributions are typed ``Any`` because neither package is a dependency, and because the attributes
that are read depend on the class.

Shapes come from the stored parameters and not from ``batch_shape``. That is static pytree data in
both packages, so it is stale in a distribution that is passed to or returned from ``vmap``.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax import families
from infogeo_jax._jax.arrays import as_array, is_tracer
from infogeo_jax._jax.masked_autodiff import attach_nan_derivative
from infogeo_jax._jax.types import AnyArray
from infogeo_jax.core.family import Family
from infogeo_jax.families.products import independent
from infogeo_jax.interop.class_mappings import CLASS_MAPPINGS, DISTRAX_PARAM_NAMES, ClassMapping

_PACKAGES = ("numpyro", "distrax")
_MAPPINGS_BY_FAMILY = {mapping.family_name: mapping for mapping in CLASS_MAPPINGS}
_MAPPINGS_BY_CLASS = {
    class_name: mapping
    for mapping in CLASS_MAPPINGS
    for class_name in (mapping.numpyro_class, mapping.distrax_class)
    if class_name
}
# NumPyro has separate classes for logits and for probabilities, with the same fixed parameters.
_MAPPINGS_BY_CLASS |= {
    mapping.numpyro_class.replace("Logits", "Probs"): mapping._replace(param_names=("probs",))
    for mapping in CLASS_MAPPINGS
    if mapping.param_names == ("logits",)
}


def from_distribution(distribution: Any) -> tuple[Family, Array]:
    """Converts a NumPyro or distrax distribution to a built-in family and natural parameters.

    A parameter that the family holds fixed, such as ``total_count``, must have one value for the
    whole batch. To convert a batch with several values, call this function under ``jax.vmap``.
    To differentiate with respect to one, pass it as a single number or use ``jax.vmap``: the family
    cannot attribute a derivative to the separate entries of an array, so those get NaN.

    Args:
        distribution: A NumPyro or distrax distribution that has a built-in family, or an
            ``Independent`` of one.

    Returns:
        ``(family, theta)``, where ``theta`` has shape ``(*distribution.batch_shape, family.dim)``.
        ``theta`` is NaN where the parameters are invalid, or where a traced fixed parameter
        differs from its first valid entry.

    Raises:
        TypeError: If ``distribution`` has no built-in family, or a subclass overrides its density.
        ValueError: If a fixed parameter that is not traced varies over the batch.

    Examples:
        >>> import numpyro.distributions as dist
        >>> family, theta = ig.interop.from_distribution(dist.Normal(4.0, 2.0))
        >>> print(family.name, theta.tolist())
        normal() [1.0, -0.125]
    """
    # Matching by name avoids importing either package. The most derived class takes precedence.
    for cls in type(distribution).__mro__:
        if _get_package(cls) not in _PACKAGES:
            if "log_prob" in vars(cls):
                break
        elif cls.__name__ in _CUSTOM_CONVERTERS:
            return _CUSTOM_CONVERTERS[cls.__name__](distribution)
        elif cls.__name__ in _MAPPINGS_BY_CLASS:
            return _convert_with_mapping(_MAPPINGS_BY_CLASS[cls.__name__], distribution)
    supported_classes = ", ".join(sorted({*_MAPPINGS_BY_CLASS, *_CUSTOM_CONVERTERS}))
    raise TypeError(
        f"{type(distribution).__name__} is not a NumPyro or distrax distribution that has a "
        "built-in family. The supported classes, and their subclasses that do not override "
        f"`log_prob`, are: {supported_classes}."
    )


def _get_package(cls: type) -> str:
    return cls.__module__.split(".")[0]


def _is_distrax(distribution: Any) -> bool:
    return "distrax" in map(_get_package, type(distribution).__mro__)


def _read_param(distribution: Any, name: str) -> AnyArray:
    """Returns a parameter as it is stored. The properties of distrax broadcast to the batch."""
    attribute = f"_{DISTRAX_PARAM_NAMES.get(name, name)}" if _is_distrax(distribution) else name
    return as_array(getattr(distribution, attribute), name)


def _read_standard_params(distribution: Any, names: tuple[str, ...]) -> dict[str, AnyArray]:
    """Returns the parameters ``names``, or the probabilities if distrax stores no logits."""
    if _is_distrax(distribution) and names == ("logits",) and distribution._logits is None:
        names = ("probs",)
    return {name: _read_param(distribution, name) for name in names}


def _reduce_fixed_param(values: AnyArray, name: str) -> AnyArray | int:
    """Returns the one number that a family takes from ``values``, a parameter with batch axes."""
    if values.size == 0:
        return 1  # Valid for every family, and used by no batch element.
    if values.size == 1:
        return values.reshape(())
    if not is_tracer(values):
        if np.unique(np.asarray(values)).size > 1:
            raise ValueError(
                f"`{name}` is a fixed parameter of the family, so it must be one number, but is "
                f"{values}. Construct and convert each batch element under `jax.vmap`."
            )
        return values.ravel()[0]
    entries = jnp.ravel(values)
    is_valid = jnp.isfinite(entries) & ((entries > 0) | (name == "loc"))
    value = entries[jnp.argmax(is_valid)]
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    # The family has a derivative only in the direction that keeps all entries equal.
    return value + attach_nan_derivative(jnp.zeros_like(value), False, [entries - value])


def _build_member(
    mapping: ClassMapping, distribution: Any, standard_params: dict[str, AnyArray]
) -> tuple[Family, Array]:
    """Builds the family of ``mapping`` for ``distribution``, and θ from ``standard_params``."""
    build_family = getattr(families, mapping.family_name)
    sizes = distribution.event_shape[:1]
    if mapping.has_size and not sizes:  # A categorical's observation is a scalar.
        (class_weights,) = standard_params.values()
        sizes = class_weights.shape[-1:]
    if mapping.fixed_param is None:
        family = build_family(*sizes)
        return family, family.from_params(**standard_params)

    fixed_values = _read_param(distribution, mapping.fixed_param)
    fixed_value = _reduce_fixed_param(fixed_values, mapping.fixed_param)
    family = build_family(*sizes, fixed_value)
    theta = family.from_params(**standard_params)
    if is_tracer(fixed_values):
        # A traced value cannot raise an error. A factor of NaN makes the derivatives NaN too.
        factor = jnp.where(fixed_values == fixed_value, 1.0, jnp.nan)[..., None]
        return family, jnp.multiply(*jnp.broadcast_arrays(theta, factor))
    fixed_shape = fixed_values.shape
    if not _is_distrax(distribution):
        # NumPyro gives all parameters one rank, but `vmap` does not map a static `total_count`.
        fixed_shape = fixed_shape[max(0, len(fixed_shape) - theta.ndim + 1) :]
    return family, jnp.broadcast_to(theta, np.broadcast_shapes(theta.shape, (*fixed_shape, 1)))


def _convert_with_mapping(mapping: ClassMapping, distribution: Any) -> tuple[Family, Array]:
    """Converts a distribution whose attributes are the standard parameters in ``mapping``."""
    standard_params = _read_standard_params(distribution, mapping.param_names)
    return _build_member(mapping, distribution, standard_params)


def _convert_expanded(distribution: Any) -> tuple[Family, Array]:
    """Converts NumPyro's ``ExpandedDistribution``, keeping what ``vmap`` did to its base."""
    family, theta = from_distribution(distribution.base_dist)
    base_rank = len(distribution.base_dist.batch_shape)
    new_rank = len(distribution.batch_shape) - base_rank
    new_shape, base_shape = distribution.batch_shape[:new_rank], distribution.batch_shape[new_rank:]
    # A `vmap` has added this many leading axes to the base, or removed them if it is negative.
    rank_change = theta.ndim - 1 - base_rank
    mapped_rank, removed_rank = max(0, rank_change), max(0, -rank_change)
    shape = (*theta.shape[:mapped_rank], *new_shape, *base_shape[removed_rank:], family.dim)
    theta = jnp.expand_dims(theta, range(mapped_rank, mapped_rank + new_rank))
    return family, jnp.broadcast_to(theta, shape)


def _convert_independent(distribution: Any) -> tuple[Family, Array]:
    """Converts an ``Independent``, merging each reinterpreted batch axis into the axis of θ."""
    # NumPyro and distrax use different names for the wrapped distribution.
    base_distribution = getattr(distribution, "base_dist", None) or distribution.distribution
    family, theta = from_distribution(base_distribution)
    for _ in range(distribution.reinterpreted_batch_ndims):
        family = independent(family, theta.shape[-2])
        theta = theta.reshape(*theta.shape[:-2], family.dim)
    return family, theta


def _convert_gamma_poisson(distribution: Any) -> tuple[Family, Array]:
    """Converts NumPyro's ``GammaPoisson``, a negative binomial whose odds are 1 / rate."""
    mapping = _MAPPINGS_BY_FAMILY["negative_binomial"]._replace(fixed_param="concentration")
    return _build_member(mapping, distribution, {"logits": -jnp.log(distribution.rate)})


def _convert_diagonal_normal(distribution: Any) -> tuple[Family, Array]:
    """Converts distrax's ``MultivariateNormalDiag``, whose scales may be negative."""
    family = independent(families.normal(), distribution.event_shape[0])
    loc, scale = _read_param(distribution, "loc"), jnp.abs(distribution.scale.diag)
    return family, family.from_params(loc=loc, scale=scale)


def _convert_normal_from_factor(distribution: Any, factor: Array) -> tuple[Family, Array]:
    """Converts a normal of covariance ``factor @ factor.mT``, without forming that product."""
    triangle = jnp.linalg.qr(factor.mT, mode="r")
    signs = jnp.sign(jnp.diagonal(triangle, axis1=-2, axis2=-1))[..., None]
    params = {"loc": _read_param(distribution, "loc"), "scale_tril": (signs * triangle).mT}
    return _build_member(_MAPPINGS_BY_FAMILY["multivariate_normal"], distribution, params)


def _convert_linear_normal(distribution: Any) -> tuple[Family, Array]:
    """Converts distrax's ``MultivariateNormalFromBijector``, whose scale is any square matrix."""
    return _convert_normal_from_factor(distribution, distribution.scale.matrix)


def _convert_low_rank_normal(distribution: Any) -> tuple[Family, Array]:
    """Converts NumPyro's ``LowRankMultivariateNormal``."""
    diagonal = jnp.vectorize(jnp.diag, signature="(n)->(n,n)")(jnp.sqrt(distribution.cov_diag))
    join_columns = jnp.vectorize(lambda *blocks: jnp.hstack(blocks), signature="(n,k),(n,n)->(n,m)")
    return _convert_normal_from_factor(
        distribution, join_columns(distribution.cov_factor, diagonal)
    )


def _convert_one_hot_categorical(distribution: Any) -> tuple[Family, Array]:
    """Converts distrax's ``OneHotCategorical`` to a multinomial with one trial."""
    family = families.multinomial(distribution.num_categories, 1)
    return family, family.from_params(**_read_standard_params(distribution, ("logits",)))


# Converters by class name. They take precedence over `_MAPPINGS_BY_CLASS`.
_CUSTOM_CONVERTERS: dict[str, Callable[..., tuple[Family, Array]]] = {
    "Independent": _convert_independent,
    "ExpandedDistribution": _convert_expanded,
    "GammaPoisson": _convert_gamma_poisson,
    "LowRankMultivariateNormal": _convert_low_rank_normal,
    "MultivariateNormalDiag": _convert_diagonal_normal,
    "MultivariateNormalTri": _convert_linear_normal,
    "MultivariateNormalFromBijector": _convert_linear_normal,
    "OneHotCategorical": _convert_one_hot_categorical,
}
