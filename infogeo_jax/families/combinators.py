"""Families derived from another by a change of variable or an affine restriction of θ."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.callables import as_callable_pytree
from infogeo_jax._jax.closures import depends_on_argument
from infogeo_jax._jax.types import ArrayFn, ArrayInput, PRNGKey
from infogeo_jax.core import expectations, observations
from infogeo_jax.core.entropies import attach_entropy_rule, compute_part_entropy
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Support, check_support
from infogeo_jax.core.validation import check_family
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.numerics.reductions import dot

# Maps θ and η to an expectation under that member.
type _ExpectationFn = Callable[[Array, Array], Array]


def transformed(
    family: Family,
    forward: ArrayFn,
    inverse: ArrayFn,
    *,
    log_jacobian: ArrayFn | None = None,
    expected_log_jacobian: _ExpectationFn | None = None,
    support: Support | None = None,
    event_shape: Sequence[int] | None = None,
    name: str | None = None,
) -> Family:
    """Returns the family of y = ``forward(x)``, where x follows a member of ``family``.

    The sufficient statistics are t(x) and the log base measure is log h(x) + ``log_jacobian(y)``,
    both at x = ``inverse(y)``.

    Args:
        family: The family of x. It must have ``sufficient_statistics``.
        forward: Maps one observation x to y.
        inverse: Maps one observation y to x.
        log_jacobian: Maps y to the scalar ``log |det dx/dy|``. By default it is computed by
            differentiating ``inverse``. For discrete observations, pass ``lambda y: 0.0``.
        expected_log_jacobian: Maps θ and η to the expectation of ``log_jacobian``. Without it, an
            entropy integrates a non-constant ``log_jacobian`` over the support of ``family``.
        support: The set of observations y, outside which the log density is −inf. It is not
            inherited from ``family``.
        event_shape: The shape of y. By default it is the shape of x.
        name: The family's name in error messages.

    Returns:
        A ``Family`` with the same θ, ψ, domain, geometry and standard parameters as ``family``. It
        has no ``recenter`` hook.

    Raises:
        TypeError: If ``family`` is not a ``Family``, ``support`` is not a support, or a function
            argument is not callable.
        ValueError: If ``family`` has no ``sufficient_statistics``. Evaluating a density raises it
            if x and y differ in size and ``log_jacobian`` is None.

    Examples:
        >>> normal = ig.families.normal()
        >>> logit_normal = ig.transformed(normal, jax.nn.sigmoid, jax.scipy.special.logit)
        >>> print(f"{ig.log_prob(logit_normal, [0.0, -0.5], 0.5):.4f}")
        0.4674
    """
    check_family(family)
    family.get_required_hook("sufficient_statistics")
    if support is not None:
        check_support(support)
    forward = as_callable_pytree(forward, "forward")
    inverse = as_callable_pytree(inverse, "inverse")
    log_jacobian = as_callable_pytree(log_jacobian, "log_jacobian")
    if log_jacobian is None:
        log_jacobian = Partial(_compute_log_jacobian, inverse)
    expected_log_jacobian = as_callable_pytree(expected_log_jacobian, "expected_log_jacobian")
    if expected_log_jacobian is None:
        expected_log_jacobian = Partial(_integrate_log_jacobian, family, forward, log_jacobian)
    sampler = Partial(_sample_transformed_observation, family, forward)
    return family.replace(
        log_partition=family.log_partition,
        sufficient_statistics=Partial(_compute_transformed_statistics, family, inverse),
        log_base_measure=Partial(
            _compute_transformed_log_base_measure, family, inverse, log_jacobian, support
        ),
        expected_log_base_measure=Partial(
            _compute_transformed_expected_log_base_measure, family, expected_log_jacobian
        ),
        sampler=sampler if expectations.can_sample(family) else None,
        support=support,
        event_shape=family.event_shape if event_shape is None else event_shape,
        recenter=None,
        name=name or f"transformed({family.name})",
        check_reference=False,
    )


def _compute_log_jacobian(inverse: ArrayFn, y: Array) -> Array:
    """Computes ``log |det dx/dy|`` by differentiating ``inverse``."""
    jacobian = jax.jacfwd(lambda y: jnp.asarray(inverse(y)))(y)
    if jacobian.size != y.size**2:
        raise ValueError("`inverse` changes the number of entries, so `log_jacobian` is required.")
    if y.size == 1:
        return jnp.log(jnp.abs(jacobian.reshape(())))
    return jnp.linalg.slogdet(jacobian.reshape(y.size, y.size)).logabsdet


def _integrate_log_jacobian(
    family: Family, forward: ArrayFn, log_jacobian: ArrayFn, theta: Array, eta: Array
) -> Array:
    """Computes E[log_jacobian(forward(x))], by quadrature unless the integrand is constant."""

    def evaluate_integrand(x: Array) -> Array:
        return jnp.asarray(log_jacobian(forward(x)), theta.dtype)

    placeholder = jnp.zeros(family.event_shape, theta.dtype)
    if not depends_on_argument(evaluate_integrand, placeholder):
        return evaluate_integrand(placeholder)
    purpose = "With no `expected_log_jacobian`, this expectation"
    return expectations.compute_expectation(family, theta, evaluate_integrand, purpose)


def _compute_transformed_statistics(family: Family, inverse: ArrayFn, y: Array) -> Array:
    return observations.evaluate_statistics(family, jnp.asarray(inverse(y)))


def _compute_transformed_log_base_measure(
    family: Family, inverse: ArrayFn, log_jacobian: ArrayFn, support: Support | None, y: Array
) -> Array:
    x = jnp.asarray(inverse(y))
    log_h = observations.evaluate_log_base_measure(family, x) + log_jacobian(y)
    return log_h if support is None else jnp.where(support.contains_point(y), log_h, -math.inf)


def _compute_transformed_entropy(
    family: Family, expected_log_jacobian: _ExpectationFn, theta: Array
) -> Array:
    eta = compute_gradient(family.log_partition, theta)
    return compute_part_entropy(family, theta) - expected_log_jacobian(theta, eta)


@attach_entropy_rule(_compute_transformed_entropy)
def _compute_transformed_expected_log_base_measure(
    family: Family, expected_log_jacobian: _ExpectationFn, theta: Array, eta: Array
) -> Array:
    expected_log_h = expectations.compute_expected_log_base_measure(family, theta)
    return expected_log_h + expected_log_jacobian(theta, eta)


def _sample_transformed_observation(
    family: Family, forward: ArrayFn, key: PRNGKey, theta: Array
) -> Array:
    return forward(expectations.sample_observation(family, key, theta))


def restricted(family: Family, embed: ArrayFn, reference: ArrayInput, **options: Any) -> Family:
    """Returns the subfamily θ = ``embed(u)`` of ``family``, with natural parameters u.

    For ``embed(u)`` = Au + b, the log-partition function is ψ(Au + b), the sufficient statistics
    are Aᵀt(x), and the log base measure is log h(x) + b·t(x).

    Args:
        family: The full family, of dimension d.
        embed: An affine function from u, shape ``(k,)``, to θ, shape ``(d,)``.
        reference: One u inside the domain, shape ``(k,)``.
        **options: Keyword arguments of ``Family``, which override the derived ones.

    Returns:
        A ``Family`` of dimension k with the observations of ``family``. Its domain is the set of u
        whose ``embed(u)`` is in the domain of ``family``. Unless ``options`` sets them, its
        ``to_params`` returns the standard parameters of ``family``, and it has no ``from_params``,
        ``guess``, ``recenter`` or ``boundary``, so it allows no masks.

    Raises:
        TypeError: If ``family`` is not a ``Family`` or ``embed`` is not callable.
        ValueError: If ``embed`` is not affine or does not return shape ``(d,)``, or if
            ``reference`` is not a vector inside the domain.

    Examples:
        >>> erlang = ig.restricted(ig.families.gamma(), lambda u: jnp.array([3.0, u[0]]), [-1.0])
        >>> print(ig.fit(erlang, [1.0, 2.0]).theta)
        [-2.]
    """
    check_family(family)
    embed = Partial(_call_checked_embedding, family, as_callable_pytree(embed, "embed"))
    dim = np.size(reference)
    defaults: dict[str, Any] = {
        "name": f"restricted({family.name})",
        "support": family.support,
        "event_shape": family.event_shape,
        "compute_dtype": family.compute_dtype,
    }
    if family.sufficient_statistics is not None:
        compute_statistics = _bind_dimension(_compute_restricted_statistics, dim)
        compute_log_base_measure = _bind_dimension(_compute_restricted_log_base_measure, dim)
        defaults["sufficient_statistics"] = Partial(compute_statistics, family, embed)
        defaults["log_base_measure"] = Partial(compute_log_base_measure, family, embed)
        defaults["expected_log_base_measure"] = Partial(
            _compute_restricted_expected_log_base_measure, family, embed
        )
    if expectations.can_sample(family):
        defaults["sampler"] = Partial(_sample_restricted_observation, family, embed)
    if family.has_hook("to_params"):
        to_params = family.get_required_hook("to_params")
        defaults["to_params"] = Partial(_call_on_embedding, to_params, embed)
    log_partition = Partial(_call_on_embedding, family.log_partition, embed)
    return Family(log_partition, reference, **(defaults | options))


@functools.cache
def _bind_dimension(function: Callable[..., Array], dim: int) -> Callable[..., Array]:
    """Binds ``dim`` as a static first argument, cached so that equal calls give equal families."""
    return functools.partial(function, dim)


def _call_checked_embedding(family: Family, embed: ArrayFn, u: Array) -> Array:
    """Returns ``embed(u)``, after checking at trace time its shape and that it is affine."""

    def compute_theta(u: Array) -> Array:
        return jnp.asarray(embed(u), u.dtype)

    def compute_tangent(u: Array) -> Array:
        return jax.jvp(compute_theta, (u,), (jnp.zeros_like(u),))[1]

    u = jnp.asarray(u)
    if (shape := jax.eval_shape(compute_theta, u).shape) != (family.dim,):
        raise ValueError(f"`embed` must return one theta, of shape {(family.dim,)}, not {shape}.")
    # A function is affine if its derivative does not depend on the point.
    if depends_on_argument(compute_tangent, u):
        raise ValueError(
            "`embed` must be affine, or its image is not an exponential family. To project onto "
            "or fit a curved set, use `ig.Curved`."
        )
    return compute_theta(u)


def _call_on_embedding[T](function: Callable[[Array], T], embed: ArrayFn, u: Array) -> T:
    return function(embed(u))


def _compute_restricted_statistics(dim: int, family: Family, embed: ArrayFn, x: Array) -> Array:
    """Computes Aᵀt(x), where ``embed(u)`` = Au + b."""
    _, multiply_transpose = jax.vjp(embed, jnp.zeros(dim, x.dtype))
    (statistics,) = multiply_transpose(observations.evaluate_statistics(family, x))
    return statistics


def _compute_restricted_log_base_measure(
    dim: int, family: Family, embed: ArrayFn, x: Array
) -> Array:
    """Computes log h(x) + b·t(x), where b = ``embed(0)``."""
    offset = embed(jnp.zeros(dim, x.dtype))
    offset_term = dot(offset, observations.evaluate_statistics(family, x))
    return observations.evaluate_log_base_measure(family, x) + offset_term


def _compute_restricted_entropy(family: Family, embed: ArrayFn, u: Array) -> Array:
    return compute_part_entropy(family, embed(u))


@attach_entropy_rule(_compute_restricted_entropy)
def _compute_restricted_expected_log_base_measure(
    family: Family, embed: ArrayFn, u: Array, eta: Array
) -> Array:
    """Computes E[log h] + b·E[t], with the h and t of ``family`` and b = ``embed(0)``."""
    offset = embed(jnp.zeros_like(u))
    offset_term = dot(offset, compute_gradient(family.log_partition, embed(u)))
    return expectations.compute_expected_log_base_measure(family, embed(u)) + offset_term


def _sample_restricted_observation(family: Family, embed: ArrayFn, key: PRNGKey, u: Array) -> Array:
    return expectations.sample_observation(family, key, embed(u))
