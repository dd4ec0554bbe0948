"""The fraction s of a path from a ball's center at which the divergence equals the radius.

The divergence grows as s² near the center, so Newton's method runs on the logarithms of both. It
maintains a bracket, and bisects where a step would leave the bracket.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.solvers.hessian import HessianOperator
from infogeo_jax.solvers.implicit import attach_implicit_derivative
from infogeo_jax.solvers.loop import minimize_problem
from infogeo_jax.solvers.newton import scale_by_newton
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.problem import Problem, QuadraticModel, TerminationState

# A step that leaves more than this fraction of the log ratio is followed by bisection.
_SLOW_PROGRESS_RATIO = 0.9
# The length scale of log s. Near log s = 0, the loop stops at steps below eps times this.
_LENGTH_SCALE = 1e-3


class _Bracket(NamedTuple):
    log_ratio: Array  # log(divergence / radius) at the iterate, or inf where that is NaN.
    lower: Array  # The latest log s inside the ball.
    upper: Array  # The latest log s outside the ball.
    upper_log_ratio: Array


type _RadiusModel = QuadraticModel[_Bracket]


@dataclasses.dataclass(frozen=True)
class _RadiusProblem(Problem[_Bracket]):
    """Solves divergence(log s) = radius for u = [log s] ≤ 0."""

    divergence: ArrayFn
    radius: Array
    start: Array

    def build_default_solver(self) -> optax.GradientTransformationExtraArgs:
        return scale_by_newton()

    def _compute_log_ratio(self, u: Array) -> Array:
        # Clamp the value at 0 but keep the derivative, which `jnp.minimum` would not.
        log_fraction = jnp.where(u[0] < 0, u[0], u[0] - lax.stop_gradient(u[0]))
        return jnp.log(self.divergence(log_fraction) / self.radius)

    def evaluate_objective(self, u: Array, model: _RadiusModel) -> Array:
        return self._compute_log_ratio(u) ** 2 / 2

    def apply_step(self, u: Array, step: Array, model: _RadiusModel) -> Array:
        return jnp.minimum(u + step, 0)

    def create_initial_model(self) -> _RadiusModel:
        inf = jnp.full_like(self.radius, np.inf)
        bracket = _Bracket(log_ratio=inf, lower=-inf, upper=inf, upper_log_ratio=inf)
        return QuadraticModel.create_initial(self.start, bracket)

    def compute_quadratic_model(
        self, u: Array, previous: _RadiusModel, is_running: Array
    ) -> _RadiusModel:
        log_fraction = u[0]
        log_ratio, slope = jax.jvp(self._compute_log_ratio, (u,), (jnp.ones_like(u),))
        # The divergence is NaN beyond the end of the path, which counts as outside the ball.
        log_ratio = jnp.where(jnp.isnan(log_ratio), np.inf, log_ratio)
        lower = jnp.where(log_ratio <= 0, log_fraction, previous.aux.lower)
        upper = jnp.where(log_ratio > 0, log_fraction, previous.aux.upper)
        upper_log_ratio = jnp.where(log_ratio > 0, log_ratio, previous.aux.upper_log_ratio)

        # Where the divergence is flat, the Newton step is huge. Limit it to the distance that
        # quadratic growth could require.
        finite_error = jnp.where(jnp.isfinite(log_ratio), jnp.abs(log_ratio), 0)
        max_step = jnp.abs(log_fraction) + jnp.maximum(finite_error, 1)
        newton_step = jnp.where(slope > 0, -log_ratio / slope, -jnp.sign(log_ratio) * max_step)
        proposal = jnp.minimum(log_fraction + jnp.clip(newton_step, -max_step, max_step), 0)
        proposal = jnp.where(jnp.isnan(proposal), log_fraction - max_step, proposal)

        required_error = _SLOW_PROGRESS_RATIO * jnp.abs(previous.aux.log_ratio)
        is_slow = is_running & (jnp.abs(log_ratio) > required_error)
        is_rejected = is_slow | (proposal < lower) | (proposal > upper) | jnp.isinf(log_ratio)
        should_bisect = jnp.isfinite(upper - lower) & is_rejected
        step = jnp.where(should_bisect, (lower + upper) / 2, proposal) - log_fraction

        is_endpoint_inside = (log_fraction == 0) & (log_ratio <= 0)
        error = jnp.minimum(jnp.maximum(jnp.abs(log_ratio), jnp.abs(step)), 1)
        grad = jnp.where(jnp.isfinite(log_ratio * slope), log_ratio * slope, jnp.sign(log_ratio))
        zeros = jnp.zeros_like(u)
        return QuadraticModel(
            value=log_ratio**2 / 2,
            grad=zeros + grad,
            step=zeros + step,
            decrement=jnp.where(is_endpoint_inside, 0, error),
            length_scale=zeros + _LENGTH_SCALE,
            grad_noise=zeros,
            aux=_Bracket(log_ratio, lower, upper, upper_log_ratio),
        )

    def check_convergence(
        self, u: Array, model: _RadiusModel, previous: _RadiusModel, tolerance: float
    ) -> tuple[Array, Array]:
        # Once the bracket has collapsed, the remaining error comes from the rounding of θ itself.
        bracket = model.aux
        is_collapsed = bracket.upper - bracket.lower <= tolerance**2
        return model.decrement <= tolerance, jnp.isfinite(bracket.upper_log_ratio) & is_collapsed

    def get_status(self, termination: TerminationState[_Bracket]) -> Array:
        return select_status([(termination.converged, Status.SUCCESS)], Status.NOT_CONVERGED)


class RadiusResult(NamedTuple):
    """The result of ``solve_radius_equation``."""

    log_fraction: Array  # log s, which is 0 if the end of the path is inside the ball.
    status: Array
    num_steps: Array


def solve_radius_equation(
    divergence: ArrayFn,
    radius: Array,
    initial_fraction: Array | None,
    is_active: Array,
    call: CallContext,
    solver_options: SolverOptions,
) -> RadiusResult:
    """Solves ``divergence(log s) = radius`` for s in (0, 1], as a constant.

    Args:
        divergence: Maps log s to the divergence from the center, an increasing function.
        radius: The radius, a scalar.
        initial_fraction: The initial guess for s. If None or outside (0, 1), the solve starts at 1.
        is_active: Whether to solve for this batch element.
        call: The context of the public call, which sets the default tolerance.
        solver_options: The optimizer, the tolerance and the step limit.
    """
    start = jnp.zeros(1, radius.dtype)
    if initial_fraction is not None:
        is_interior = (initial_fraction > 0) & (initial_fraction < 1)
        start += jnp.where(is_interior, jnp.log(lax.stop_gradient(initial_fraction)), 0)
    problem = _RadiusProblem(divergence, lax.stop_gradient(radius), start)
    result = minimize_problem(problem, is_active, call, solver_options)
    return save_residuals(RadiusResult(result.u[0], result.status, result.num_steps))


def attach_radius_derivative(
    divergence: ArrayFn, radius: Array, log_fraction: Array, is_root: Array
) -> Array:
    """Returns ``log_fraction`` with the implicit derivatives of ``divergence(log s) = radius``.

    The derivatives are 0 unless ``is_root``, which says that ``log_fraction`` solves the equation.
    """

    def divide_by_slope(is_root: Array, jacobian: HessianOperator, rhs: Array) -> Array:
        return jnp.where(is_root, rhs / jacobian.diagonal, 0)

    radius = jnp.where(is_root, radius, 0)
    u = attach_implicit_derivative(
        lambda u: (divergence(u[0]) - radius)[None],
        root=log_fraction[None],
        is_free=is_root[None],
        diagonal=None,
        solve=Partial(divide_by_slope, is_root),
    )
    return u[0]
