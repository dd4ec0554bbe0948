"""A safeguarded Newton method, as optax transformations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from infogeo_jax._jax.precision import call_with_precision
from infogeo_jax._jax.types import Numeric, PyTree
from infogeo_jax.solvers.hessian import InverseHessian
from infogeo_jax.solvers.line_search import scale_by_line_search
from infogeo_jax.solvers.transformations import FlatParams, wrap_stateless_update

# Where the objective is flat, a coordinate moves by at most this multiple of its magnitude.
_MAX_RELATIVE_STEP = 8


def compute_max_step_size(params: Array, scale: Numeric) -> Array:
    """Computes how far each coordinate may move in one step, given its length ``scale``."""
    return _MAX_RELATIVE_STEP * (jnp.abs(params) + scale)


def compute_min_curvature(grad: Array, params: Array, scale: Numeric = 1) -> Array:
    """Computes the Hessian diagonal that limits a saturated coordinate to its maximum step size."""
    return jnp.abs(grad) / compute_max_step_size(params, scale)


@jax.jit
def _solve_newton_system(hessian: Array, grad: Array, params: Array) -> Array:
    """Computes the safeguarded −H⁻¹g in float64, and returns it in the dtype of ``grad``."""

    def solve_in_scope(*arrays: Array) -> Array:
        matrix, rhs, x = (array.astype(jnp.float64) for array in arrays)
        inverse = InverseHessian.factorize(matrix, compute_min_curvature(rhs, x))
        return -inverse(rhs).astype(grad.dtype)

    return call_with_precision(solve_in_scope, hessian, grad, params, dtype=jnp.float64)


def scale_by_newton() -> optax.GradientTransformationExtraArgs:
    """Transforms the gradient g of a convex function into the Newton step −H⁻¹g.

    The step already has its negative sign, so add it to the parameters x with no learning rate.
    Each diagonal entry of the Hessian H is raised to at least ``abs(g) / (8 * (abs(x) + 1))``,
    which keeps the step finite where the function is flat. A singular H gets a small ridge.

    ``update(grad, state, params, **extra_args)`` takes any pytree of real parameters, with d
    entries in all, and these keyword arguments. It passes any other to ``value_fn`` if that accepts
    it.

    - ``value_fn``: the objective, whose Hessian at ``params`` is formed as a ``(d, d)`` matrix.
    - ``newton_step`` (optional): a precomputed step, which is returned unchanged.
      ``value_fn`` is then still required, but is not called.

    Returns:
        A stateless transformation whose ``update`` returns the step, structured like ``grad``. It
        may leave the domain or overshoot, and contains NaN if the gradient or the Hessian does.

    Examples:
        One step reaches the minimum of a quadratic.

        >>> def f(x):
        ...     return jnp.sum((x - 3) ** 2)
        >>> solver, x = ig.solvers.scale_by_newton(), jnp.array([1.0])
        >>> step, _ = solver.update(jax.grad(f)(x), solver.init(x), x, value_fn=f)
        >>> print(f"{step[0]:.4f}")
        2.0000
    """

    def compute_step(
        grad: PyTree,
        params: PyTree,
        /,
        *,
        value_fn: Callable[..., Array],
        newton_step: PyTree = None,
        **extra_args: object,
    ) -> PyTree:
        if newton_step is not None:
            return newton_step
        flat = FlatParams(params, grad)
        hessian = jax.hessian(flat.flatten_objective(value_fn, extra_args))(flat.params)
        return flat.unflatten_updates(_solve_newton_system(hessian, flat.updates, flat.params))

    return wrap_stateless_update(compute_step)


def newton() -> optax.GradientTransformationExtraArgs:
    """Builds the default solver: Newton's method with a line search, for a convex function.

    It chains :func:`scale_by_newton` and :func:`scale_by_line_search`, so each step is shortened
    until it stays in the domain and descends.

    ``update(grad, state, params, **extra_args)`` takes any pytree of real parameters, with d
    entries in all, and these keyword arguments. It passes any other to ``value_fn`` if that accepts
    it.

    - ``value``: the objective at ``params``, a scalar.
    - ``grad``: its gradient at ``params``.
    - ``value_fn``: the objective, which must be NaN or infinite outside its domain.
    - ``newton_step`` (optional): a precomputed Newton step.
    - ``grad_noise`` (optional): the rounding error of each entry of ``grad``.

    Returns:
        A transformation whose ``update`` returns the step to add to ``params``. That is 0 if
        the Newton step contains NaN or no step size descends.

    Examples:
        >>> def f(x):
        ...     return jnp.sum(x - 3 * jnp.log(x))
        >>> solver, x = ig.solvers.newton(), jnp.array([10.0])
        >>> state = solver.init(x)
        >>> for _ in range(8):
        ...     value, grad = jax.value_and_grad(f)(x)
        ...     step, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=f)
        ...     x = optax.apply_updates(x, step)
        >>> print(f"{x[0]:.4f}")
        3.0000
    """
    return optax.chain(scale_by_newton(), scale_by_line_search())
