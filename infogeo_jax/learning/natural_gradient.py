"""Optax transformations for parameters that are natural parameters of a family.

Each leaf that has a gradient has shape ``(..., d)``. ``update`` accepts ``family=`` for a family
that is itself being learned.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from infogeo_jax._jax.types import ArrayInput, PyTree
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import Params
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.core.validation import check_family
from infogeo_jax.geometry.metric import apply_inverse_fisher
from infogeo_jax.solvers.line_search import halve_into_domain
from infogeo_jax.solvers.transformations import TrainableLeaves, wrap_stateless_update


def _build_leafwise_transformation(
    update_leaf: Callable[[Family, Array, Array], Array], default_family: Family
) -> optax.GradientTransformationExtraArgs:
    """Builds a transformation that applies ``update_leaf(family, theta, update)`` to each leaf."""
    check_family(default_family)

    def update_tree(
        updates: PyTree, params: PyTree, /, *, family: Family | None = None, **_: object
    ) -> PyTree:
        nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Params))
        if any(isinstance(node, Params) for node in nodes):
            raise TypeError(
                "Each leaf of `params` must be a θ, because the step is taken in θ, but `params` "
                "holds a Params. Convert it with `family.from_params(**params)`."
            )
        leaves = TrainableLeaves(params, updates, allow_integers=True)
        update_member = functools.partial(update_leaf, default_family if family is None else family)
        return leaves.build_updates(list(map(update_member, leaves.params, leaves.updates)))

    return wrap_stateless_update(update_tree)


@pointwise(params="point", grads="vector", damping="scalar")
def _precondition_gradient(
    family: Family, params: Array, grads: Array, damping: Array, *, call: CallContext
) -> Array:
    """Computes (∇²ψ + damping·I)⁺ grads at ``params``. It is NaN if ``damping`` is negative."""
    step = apply_inverse_fisher(family, params, grads, damping, call.rounding["grads"])
    return call.mask_result(step, damping >= 0)


def scale_by_inverse_fisher(
    family: Family, damping: ArrayInput = 0
) -> optax.GradientTransformationExtraArgs:
    """Rescales a gradient g to the natural gradient (∇²ψ(θ) + damping·I)⁺ g.

    Chain it before any optimizer.

    Args:
        family: The exponential family, of dimension d. Each leaf of the parameters holds its θ,
            shape ``(..., d)``.
        damping: A nonnegative number that is added to the diagonal of the Fisher matrix.

    Returns:
        A stateless optax transformation. Its ``update`` raises a ``ValueError`` without ``params``,
        and accepts ``family=`` for a family that is itself being learned. An update is NaN where θ
        is outside the domain, g is not finite or ``damping`` is negative.

    Raises:
        TypeError: If ``family`` is not a ``Family``.

    Examples:
        >>> scale, theta = ig.scale_by_inverse_fisher(ig.families.bernoulli()), jnp.zeros(1)
        >>> print(scale.update(jnp.ones(1), scale.init(theta), theta)[0])
        [4.]
    """

    def update_leaf(family: Family, theta: Array, grad: Array) -> Array:
        return _precondition_gradient(family, theta, grad, damping)

    return _build_leafwise_transformation(update_leaf, family)


@pointwise(params="point", updates="vector")
def _shorten_step(family: Family, params: Array, updates: Array, storage_dtype: np.dtype) -> Array:
    """Scales ``updates`` so that the new θ is in the domain after rounding to ``storage_dtype``."""
    precision = jnp.finfo(storage_dtype)

    def evaluate_rounded_psi(theta: Array) -> Array:
        rounded = lax.reduce_precision(theta, precision.nexp, precision.nmant)
        return family.log_partition(jnp.where(domain.is_infinite(family, theta), theta, rounded))

    feasible_step = halve_into_domain(evaluate_rounded_psi, *lax.stop_gradient((params, updates)))
    feasible_length = jnp.abs(lax.stop_gradient(feasible_step)).max()
    step_size = feasible_length / jnp.abs(lax.stop_gradient(updates)).max()
    # Halving once more keeps at least half of the distance to the boundary of the domain.
    return jnp.where(step_size < 1, step_size / 2, 1) * updates


def keep_in_domain(family: Family) -> optax.GradientTransformationExtraArgs:
    """Shortens the step of each θ that would leave the domain.

    Chain it after any optimizer. Such a step is halved until it ends inside the domain, and then
    once more. Any other step is unchanged.

    Args:
        family: The exponential family, of dimension d. Each leaf of the parameters holds its θ,
            shape ``(..., d)``.

    Returns:
        A stateless optax transformation. Its ``update`` raises a ``ValueError`` without ``params``,
        and accepts ``family=`` for a family that is itself being learned. An update is NaN where θ
        is already outside the domain or the step is not finite.

    Raises:
        TypeError: If ``family`` is not a ``Family``.

    Examples:
        >>> keep, theta = ig.keep_in_domain(ig.families.exponential()), jnp.array([-1.0])
        >>> print(keep.update(jnp.array([3.0]), keep.init(theta), theta)[0])
        [0.375]
    """

    def update_leaf(family: Family, theta: Array, step: Array) -> Array:
        return _shorten_step(family, theta, step, jnp.result_type(theta))

    return _build_leafwise_transformation(update_leaf, family)


def natural_gradient(
    family: Family, learning_rate: optax.ScalarOrSchedule, damping: ArrayInput = 0
) -> optax.GradientTransformationExtraArgs:
    """Builds natural-gradient descent, θ ← θ − learning_rate·(∇²ψ(θ) + damping·I)⁺ g.

    It chains ``scale_by_inverse_fisher``, the learning rate and ``keep_in_domain``.

    Args:
        family: The exponential family, of dimension d. Each leaf of the parameters holds its θ,
            shape ``(..., d)``.
        learning_rate: A number or an optax schedule.
        damping: A nonnegative number that is added to the diagonal of the Fisher matrix.

    Returns:
        An optax optimizer. Its ``update`` raises a ``ValueError`` without ``params``, and accepts
        ``family=`` for a family that is itself being learned. An update is NaN where θ is outside
        the domain, g is not finite or ``damping`` is negative.

    Raises:
        TypeError: If ``family`` is not a ``Family``.

    Examples:
        >>> normal, theta = ig.families.normal(), jnp.array([0.0, -0.5])
        >>> optimizer = ig.natural_gradient(normal, 1.0)
        >>> grad = jax.grad(lambda q: ig.kl_divergence(normal, q, [3.0, -2.0]))(theta)
        >>> print(theta + optimizer.update(grad, optimizer.init(theta), theta)[0])
        [ 3. -2.]
    """
    return optax.chain(
        scale_by_inverse_fisher(family, damping),
        optax.scale_by_learning_rate(learning_rate),
        keep_in_domain(family),
    )
