"""Conversion from a family and its natural parameters to a NumPyro or distrax distribution.

Distributions are typed ``Any`` because neither package is a dependency.
"""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from infogeo_jax import families, special
from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.masked_autodiff import substitute_invalid_primal
from infogeo_jax._jax.types import ArrayInput, PyTreeDef
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, ValidationMode, check_shapes
from infogeo_jax.core.params import Params
from infogeo_jax.core.points import as_point, call_to_params
from infogeo_jax.core.pointwise import apply_formula, pointwise
from infogeo_jax.core.validation import check_family, validate_operand
from infogeo_jax.interop.class_mappings import CLASS_MAPPINGS, DISTRAX_PARAM_NAMES, ClassMapping

# The module that holds each package's distribution classes.
_MODULE_NAMES = {"numpyro": "numpyro.distributions", "distrax": "distrax"}
# Subfamilies that hold one parameter fixed, and convert to the class of their parent family.
_PARENT_FAMILIES = {
    "normal_known_scale": "normal",
    "multivariate_normal_known_covariance": "multivariate_normal",
}
# Where θ is the log of a probability, the sign that turns its log-odds into NumPyro's `logits`.
_LOG_ODDS_SIGNS = {"negative_binomial": 1, "geometric": -1}
# The matrices that are exported as their Cholesky factor, `scale_tril`.
_FACTORED_PARAMS = ("covariance_matrix", "scale_matrix")
# Adding a constant to a categorical's logits changes only their rounding error. Beyond this, that
# error would exceed 1e-5 in float32.
_MAX_LOGIT_OFFSET = 128


def to_numpyro(family: Family, theta: ArrayInput) -> Any:
    """Converts members of a built-in family to a NumPyro distribution.

    Args:
        family: A built-in family that NumPyro has, or ``independent`` copies of one, of
            dimension d.
        theta: Natural parameters, shape ``(..., d)``.

    Returns:
        A NumPyro distribution with batch shape ``theta.shape[:-1]``. NumPyro is given NaN
        parameters where ``theta`` is outside the domain. A discrete distribution other than the
        Poisson is given logits, and a matrix is given as its Cholesky factor.

    Raises:
        TypeError: If NumPyro has no class for ``family``, or if its log-partition function or
            sufficient statistics have been replaced.
        ValueError: If NumPyro's argument validation rejects those NaN parameters.
        ImportError: If NumPyro is not installed.

    Examples:
        >>> distribution = ig.interop.to_numpyro(ig.families.normal(), [1.0, -0.125])
        >>> print(distribution.loc, distribution.scale)
        4.0 2.0
    """
    return _build_distribution("numpyro", family, theta)


def to_distrax(family: Family, theta: ArrayInput) -> Any:
    """Converts members of a built-in family to a distrax distribution.

    Args:
        family: A built-in family that distrax has, or ``independent`` copies of one, of
            dimension d.
        theta: Natural parameters, shape ``(..., d)``.

    Returns:
        A distrax distribution with batch shape ``theta.shape[:-1]``. Its parameters are NaN where
        ``theta`` is outside the domain. A discrete distribution is given logits, and a
        multivariate normal its Cholesky factor.

    Raises:
        TypeError: If distrax has no class for ``family``, or if its log-partition function or
            sufficient statistics have been replaced.
        ImportError: If distrax is not installed.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore"):  # distrax uses deprecated JAX APIs.
        ...     distribution = ig.interop.to_distrax(ig.families.normal(), [1.0, -0.125])
        >>> print(distribution.loc, distribution.scale)
        4.0 2.0
    """
    return _build_distribution("distrax", family, theta)


def _get_function_structure(family: Family) -> PyTreeDef:
    """Returns a value that identifies the ψ and t of ``family``, ignoring their bound arrays."""
    return jax.tree.structure((family.log_partition, family.sufficient_statistics))


def _is_built_in(family: Family, family_name: str, has_size_arg: bool) -> bool:
    """Returns whether ``family`` has the ψ and t of the built-in family ``family_name``.

    The name alone does not show this, because ``Family.replace`` keeps it.
    """
    size_args = [family.event_shape[0] if family.event_shape else family.dim] * has_size_arg
    built_in = getattr(families, family_name)(*size_args, *family.known.values())
    return _get_function_structure(family) == _get_function_structure(built_in)


def _factorize_matrices(params: dict[str, Array]) -> dict[str, Array]:
    """Returns ``params`` with ``scale_tril`` in place of a covariance or scale matrix."""
    return dict(
        ("scale_tril", jnp.linalg.cholesky(x)) if name in _FACTORED_PARAMS else (name, x)
        for name, x in params.items()
    )


def _compute_logits(mapping: ClassMapping, theta: Array) -> Array:
    """Computes the ``logits`` parameter from θ, without passing through a probability."""
    if mapping.family_name in _LOG_ODDS_SIGNS:
        return _LOG_ODDS_SIGNS[mapping.family_name] * (theta[0] - special.log1mexp(theta[0]))
    if not mapping.has_size:
        return theta[0]
    offset = jax.lax.stop_gradient(theta.max())
    return theta - jnp.where(jnp.abs(offset) > _MAX_LOGIT_OFFSET, offset, 0)


@pointwise(theta="unchecked")
def _compute_free_params(
    family: Family, theta: Array, mapping: ClassMapping, *, call: CallContext
) -> dict[str, Array]:
    """Computes the parameters that θ determines, in the working precision.

    θ is validated here, because a "point" operand would have its infinite logits replaced.
    """
    point, is_valid = validate_operand(family, theta, ValidationMode.POINT)
    if mapping.param_names == ("logits",):
        theta = substitute_invalid_primal(theta, is_valid, family.reference)
        params = {"logits": _compute_logits(mapping, theta)}
    else:
        params = _factorize_matrices(call_to_params(family, point))
    return {name: call.mask_result(x, is_valid) for name, x in params.items()}


def _compute_fixed_params(family: Family) -> dict[str, Array]:
    """Computes the parameters that ``family`` holds fixed, in the working precision."""
    known = {name: jnp.asarray(x, family.compute_dtype) for name, x in family.known.items()}
    return _factorize_matrices(known)


def _add_trial_count(logits: Array, count: ArrayInput) -> dict[str, ArrayInput]:
    """Returns the parameters of a binomial or multinomial, whose ``total_count`` is an integer."""
    max_count = np.iinfo(jnp.result_type(int)).max
    if not is_tracer(count):
        return {"logits": logits, "total_count": int(count) if count <= max_count else float(count)}
    # A traced count cannot choose its dtype by its value, and would be clipped.
    integer_count = jnp.asarray(count).astype(int)
    logits = jnp.where(integer_count < max_count, logits, jnp.nan)
    return {"logits": logits, "total_count": integer_count}


def _build_distribution(package: str, family: Family, theta: ArrayInput) -> Any:
    """Builds the distribution of ``theta`` in ``package``, ``"numpyro"`` or ``"distrax"``."""
    check_family(family)
    module = importlib.import_module(_MODULE_NAMES[package])
    theta = as_point(family, theta, "theta")
    family_name = family.name.split("(")[0]
    if family_name == "independent":
        factor = family.known["family"]
        # In a `Params`, the axis of the copies already is the last batch axis of `factor`.
        if not isinstance(theta, Params):
            check_shapes([Operand(theta, "theta", (family.dim,)).convert_value()[1]], family.name)
            theta = theta.reshape(*theta.shape[:-1], family.dim // factor.dim, factor.dim)
        return module.Independent(_build_distribution(package, factor, theta), 1)

    class_field = f"{package}_class"
    supported = {m.family_name: m for m in CLASS_MAPPINGS if getattr(m, class_field)}
    mapping = supported.get(_PARENT_FAMILIES.get(family_name, family_name))
    is_subfamily = family_name in _PARENT_FAMILIES
    if mapping is None or not _is_built_in(
        family, family_name, has_size_arg=mapping.has_size and not is_subfamily
    ):
        raise TypeError(
            f"{family.name} is none of the built-in families that {package} has: "
            f"{', '.join(supported)}."
        )

    params = _compute_free_params(family, theta, mapping)
    if mapping.family_name in ("binomial", "multinomial"):
        params = _add_trial_count(params["logits"], family.known["total_count"])
    elif family.known:
        fixed_params = apply_formula(_compute_fixed_params, family)
        params |= optax.tree.cast(fixed_params, optax.tree.dtype(params))
    if package == "distrax":
        params = {DISTRAX_PARAM_NAMES.get(name, name): value for name, value in params.items()}
    return getattr(module, getattr(mapping, class_field))(**params)
