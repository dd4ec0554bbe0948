"""Optax transformations that shorten a step until it is in the domain, or until it descends.

Optax's own line searches can increase the objective when they fail. They also compare values,
which stop changing in a flat tail long before the gradient has converged. This one compares slopes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.manual_axes import run_while_loop
from infogeo_jax._jax.types import ArrayFn, Numeric, PyTree
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.transformations import FlatParams, wrap_stateless_update

# Bounds the trials of a search. This many halvings take a step below float64's relative precision.
_MAX_TRIALS = 60
# A step may pass the minimum until the slope is this fraction of its initial magnitude.
_MAX_OVERSHOOT = 0.5
# Wolfe's curvature condition: a shortened step must reduce the slope's magnitude to this fraction.
CURVATURE_FACTOR = 0.9
# Rounding error may make the slope of a convex function steeper by this factor.
_MAX_SLOPE_RATIO = 1.01
# The search also ends once the relative width of its bracket is this small.
_BRACKET_TOLERANCE = 1e-3
# Within this fraction of the distance to the boundary, the search goes on only toward a barrier.
_MIN_MARGIN = 0.05
# The growth of the mean curvature that shows a barrier.
_BARRIER_GROWTH = 4
# Without a barrier, a step covers only this fraction of the distance to the boundary. Terms of ψ
# often cancel there, and the next step would have no room.
_FRACTION_TO_BOUNDARY = 0.85


class _LineSearchState(NamedTuple):
    num_trials: Array
    is_running: Array
    step_size: Array  # The next one to try.
    lower: Array  # The largest step size known to descend.
    upper: Array  # The smallest step size known to be too large.
    first_curvature: Array  # The mean curvature over the first step that descended.
    has_left_domain: Array


def _search_line(
    value_fn: ArrayFn,
    params: Array,
    step: Array,
    *,
    value: Array,
    grad: Array,
    grad_noise: Array | None,
    convex: bool,
) -> Array:
    """Implements ``scale_by_line_search`` for vectors of one dtype."""
    descent_rate = -dot(grad, step)
    slope_noise = 0 if grad_noise is None else dot(grad_noise, jnp.abs(step))
    max_value = value + np.finfo(value.dtype).eps ** 0.5 * (1 + jnp.abs(value))

    def try_step_size(state: _LineSearchState) -> _LineSearchState:
        step_size = state.step_size
        trial_value, slope = jax.jvp(value_fn, (params + step_size * step,), (step,))
        max_slope = _MAX_OVERSHOOT * descent_rate + slope_noise
        is_within_overshoot = (slope <= max_slope) & (trial_value <= max_value)
        is_descent = is_within_overshoot | ((slope <= 0) & convex)
        # The slope of a convex function decreases only across a pole, as that of −log abs(x) does.
        has_crossed_pole = convex & (slope < -_MAX_SLOPE_RATIO * descent_rate - slope_noise)
        is_finite = jnp.isfinite(trial_value) & jnp.isfinite(slope)
        is_acceptable = is_finite & is_descent & ~has_crossed_pole

        lower = jnp.where(state.is_running & is_acceptable, step_size, state.lower)
        upper = jnp.where(is_acceptable, state.upper, step_size)
        has_progressed = is_acceptable & (slope >= -CURVATURE_FACTOR * descent_rate)
        is_done = has_progressed | (upper - lower <= _BRACKET_TOLERANCE * upper)
        # Toward a logarithmic barrier, the mean curvature grows as the inverse of the remaining
        # fraction of the distance. Toward a boundary at which the function is finite, it does not.
        curvature = (slope + descent_rate) / step_size
        first_curvature = jnp.where(state.lower > 0, state.first_curvature, curvature)
        has_left_domain = state.has_left_domain | ~is_finite
        is_closing_in = curvature * (1 - step_size / upper) < _MIN_MARGIN * first_curvature
        may_be_close = is_done & (curvature < _BARRIER_GROWTH * first_curvature)
        is_at_boundary = convex & state.is_running & is_acceptable & has_left_domain
        is_at_boundary &= is_closing_in | may_be_close
        lower = jnp.where(is_at_boundary, _FRACTION_TO_BOUNDARY * lower, lower)
        # Squaring the step size reaches any order of magnitude in a few trials.
        tiny = np.finfo(step_size.dtype).tiny
        reduced_size = jnp.maximum(upper * jnp.minimum(upper, 0.5), tiny)
        return _LineSearchState(
            num_trials=state.num_trials + 1,
            is_running=state.is_running & ~is_done & ~is_at_boundary,
            step_size=jnp.where(lower > 0, jnp.sqrt(lower) * jnp.sqrt(upper), reduced_size),
            lower=lower,
            upper=upper,
            first_curvature=first_curvature,
            has_left_domain=has_left_domain,
        )

    def should_continue(state: _LineSearchState) -> Array:
        return reduce_any_across_vmap(state.is_running) & (state.num_trials < _MAX_TRIALS)

    one = jnp.ones_like(value)
    initial_state = _LineSearchState(
        num_trials=jnp.asarray(0),
        is_running=descent_rate > 0,
        step_size=one,
        lower=0 * one,
        upper=one,
        first_curvature=one,
        has_left_domain=jnp.asarray(False),
    )
    step_size = run_while_loop(should_continue, try_step_size, initial_state).lower
    # Far in a tail the slope underflows to 0, although the step still descends.
    step_size = jnp.where(descent_rate == 0, 1, step_size)
    return jnp.where(step_size > 0, step_size * step, 0)


def scale_by_line_search(convex: bool = True) -> optax.GradientTransformationExtraArgs:
    """Shortens a descent step until it stays in the domain and does not overshoot the minimum.

    The full step is taken if it descends. Otherwise a step size in (0, 1) is found by bisection
    of its logarithm. A step may pass the minimum along its line until the slope is half its
    initial magnitude, provided that the value has not increased beyond rounding error. For a convex
    objective, a step keeps a margin from a boundary of the domain at which the value is finite.

    ``update(step, state, params, **extra_args)`` takes any pytree of real parameters, and these
    keyword arguments. It passes any other to ``value_fn`` if that accepts it.

    - ``value``: the objective at ``params``, a scalar.
    - ``grad``: its gradient at ``params``.
    - ``value_fn``: the objective, which must be NaN or infinite outside its domain.
    - ``grad_noise`` (optional): the rounding error of each entry of ``grad``, which loosens the
      test of the slope.

    Args:
        convex: Whether the objective is convex. If so, a nonpositive slope at the end of a step
            proves that the value has decreased. If not, the values are always compared too.

    Returns:
        A stateless transformation whose ``update`` returns the scaled step, to be added to
        ``params``. That is 0 if the step ascends, contains NaN, or does not descend in any of 60
        trials. A step along which the slope is exactly 0 is returned unchanged.

    Examples:
        The full step from 1 to −1 overshoots the minimum of x², and half of it does not.

        >>> def f(x):
        ...     return x @ x
        >>> search, x = ig.solvers.scale_by_line_search(), jnp.array([1.0])
        >>> step, _ = search.update(-2 * x, search.init(x), x, value=f(x), grad=2 * x, value_fn=f)
        >>> print(step)
        [-1.]
    """

    def scale_step(
        step: PyTree,
        params: PyTree,
        /,
        *,
        value: Numeric,
        grad: PyTree,
        value_fn: Callable[..., Array],
        grad_noise: PyTree = None,
        **extra_args: object,
    ) -> PyTree:
        flat = FlatParams(params, step)
        scaled_step = _search_line(
            flat.flatten_objective(value_fn, extra_args),
            flat.params,
            flat.updates,
            value=jnp.asarray(value, flat.dtype),
            grad=flat.flatten_tree(grad),
            grad_noise=None if grad_noise is None else flat.flatten_tree(grad_noise),
            convex=convex,
        )
        return flat.unflatten_updates(scaled_step)

    return wrap_stateless_update(scale_step)


def halve_into_domain(value_fn: ArrayFn, params: Array, step: Array) -> Array:
    """Returns the first of step, step/2, step/4, … that ends where ``value_fn`` is finite, or 0."""

    def is_too_large(step_size: Array) -> Array:
        return (step_size > 0) & ~jnp.isfinite(value_fn(params + step_size * step))

    def halve_step_size(step_size: Array) -> Array:
        return jnp.where(step_size > 2.0**-_MAX_TRIALS, step_size / 2, 0)

    initial_size = jnp.isfinite(step).all().astype(step.dtype)
    step_size = run_while_loop(is_too_large, halve_step_size, initial_size)
    return jnp.where(step_size > 0, step_size * step, 0)


def scale_into_domain() -> optax.GradientTransformationExtraArgs:
    """Halves a step until it ends where the objective is finite.

    Chain it after any optimizer. ``update(step, state, params, **extra_args)`` takes any pytree
    of real parameters, and this keyword argument. It passes any other to ``value_fn`` if that
    accepts it.

    - ``value_fn``: the scalar objective, which must be NaN or infinite outside its domain.

    Returns:
        A stateless transformation whose ``update`` returns the first of step, step/2, step/4, …
        that ends in the domain. That is 0 if the step is not finite, or if 60 halvings do not
        suffice.

    Examples:
        From 1, the steps −3 and −1.5 leave the domain of the logarithm.

        >>> def f(x):
        ...     return -jnp.log(x).sum()
        >>> safeguard, x = ig.solvers.scale_into_domain(), jnp.array([1.0])
        >>> step, _ = safeguard.update(jnp.array([-3.0]), safeguard.init(x), x, value_fn=f)
        >>> print(step)
        [-0.75]
    """

    def scale_step(
        step: PyTree, params: PyTree, /, *, value_fn: Callable[..., Array], **extra_args: object
    ) -> PyTree:
        flat = FlatParams(params, step)
        objective = flat.flatten_objective(value_fn, extra_args)
        return flat.unflatten_updates(halve_into_domain(objective, flat.params, flat.updates))

    return wrap_stateless_update(scale_step)
