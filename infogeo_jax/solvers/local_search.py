"""Local minima over a parameterized subset of a family, and their derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.masked_autodiff import call_with_masked_gradient
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import ArrayFn, BoolLike
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.status import has_converged
from infogeo_jax.numerics.derivatives import apply_hessian, compute_gradient
from infogeo_jax.numerics.krylov import LinearOperator
from infogeo_jax.solvers.hessian import HessianOperator, should_form_hessian
from infogeo_jax.solvers.implicit import attach_implicit_derivative
from infogeo_jax.solvers.loop import minimize_problem
from infogeo_jax.solvers.nonconvex import NonconvexProblem, Objective
from infogeo_jax.solvers.options import SolverOptions

# Maps θ to the objective's value and gradient.
type ValueAndGradFn = Callable[[Array], tuple[Array, Array]]


class LocalMinimum(NamedTuple):
    """The result of a local search.

    Attributes:
        u: The minimizer, with implicit derivatives, or the initial guess if the solve failed.
        multipliers: One for each constraint: positive at a lower bound and negative at an upper.
        status: The ``Status``, as int32.
        num_steps: The number of solver steps.
        last_iterate: The u at which the solver stopped, as a constant.
        residual: The gradient at ``last_iterate``, or the constraints' violation if there are any.
    """

    u: Array
    multipliers: Array
    status: Array
    num_steps: Array
    last_iterate: Array
    residual: Array


@dataclasses.dataclass(frozen=True)
class EmbeddedProblem:
    """An objective of θ, to be minimized over the members θ = embed(u).

    Attributes:
        family: The exponential family, whose Fisher metric preconditions the search.
        evaluate: Maps θ to the objective's value and gradient.
        embed: Maps coordinates of shape ``(k,)`` to θ.
        start: The initial guess for u, shape ``(k,)``.
        is_quadratic_in_means: Whether the objective is closer to quadratic in η than in θ.
    """

    family: Family
    evaluate: ValueAndGradFn
    embed: ArrayFn
    start: Array
    is_quadratic_in_means: bool

    @property
    def is_dense(self) -> bool:
        """Whether Hessians in u are formed as matrices."""
        return should_form_hessian(self.start.size, self.family.dim)

    def compute_value_and_grad(self, u: Array) -> tuple[Array, Array]:
        """Computes the objective and its gradient with respect to ``u``."""
        theta, pullback = jax.vjp(self.embed, u)
        value, grad = self.evaluate(theta)
        return value, pullback(grad)[0]

    def _pull_back_operator(
        self, u: Array, build_operator: Callable[[Array, LinearOperator], LinearOperator]
    ) -> LinearOperator:
        """Builds JᵀAJ, for the Jacobian J of ``embed`` and A = ``build_operator(theta, J)``."""
        theta, pushforward = jax.linearize(self.embed, u)
        _, pullback = jax.vjp(self.embed, u)
        operator = build_operator(theta, pushforward)
        return lambda v: pullback(operator(pushforward(v)))[0]

    def build_metric_operator(self, u: Array) -> LinearOperator:
        """Builds the Fisher metric at ``u``, in the coordinates u."""
        compute_mean = functools.partial(compute_gradient, self.family.log_partition)
        return self._pull_back_operator(u, lambda theta, _: jax.linearize(compute_mean, theta)[1])

    def build_connection_term(self, u: Array, natural_grad: Array) -> LinearOperator:
        """Builds ∇³ψ contracted with ``natural_grad``, in the coordinates u."""

        def build_third_derivative(theta: Array, pushforward: LinearOperator) -> LinearOperator:
            direction = pushforward(natural_grad)
            psi = self.family.log_partition
            return jax.linearize(lambda x: apply_hessian(psi, x, direction), theta)[1]

        return self._pull_back_operator(u, build_third_derivative)

    def build_objective(self) -> Objective:
        """Builds the objective in u for the solve loop, with gradients stopped in its closure."""
        value_and_grad = convert_closure(self.compute_value_and_grad, self.start)
        connection_term_fn = self.build_connection_term if self.is_quadratic_in_means else None
        return Objective(
            value_and_grad=lax.stop_gradient(value_and_grad),
            build_metric=self.build_metric_operator,
            is_in_domain=lambda u: domain.is_in_domain(self.family, self.embed(u)),
            build_connection_term=connection_term_fn,
            is_dense=self.is_dense,
        )


def attach_stationary_derivative(
    residual: ArrayFn,
    root: Array,
    *,
    is_free: BoolLike,
    diagonal: Array,
    is_solved: Array,
    is_dense: bool,
) -> Array:
    """Attaches implicit derivatives to a stationary point whose Hessian may be singular.

    Args:
        residual: The gradient or the KKT residual, which is 0 at ``root``.
        root: The stationary point, shape ``(k,)``.
        is_free: The entries that were solved for. The others are constant.
        diagonal: The magnitudes by which to scale the residual's Jacobian, shape ``(k,)``.
        is_solved: Whether the solve converged. If not, the derivatives are 0.
        is_dense: Whether to form the Jacobian as a matrix.
    """

    def solve_least_squares(diagonal: Array, jacobian: HessianOperator, rhs: Array) -> Array:
        return jacobian.solve_least_squares(rhs, diagonal)

    diagonal = jnp.where(is_solved & is_free, diagonal, 0)
    return attach_implicit_derivative(
        lambda z: call_with_masked_gradient(residual, is_solved, z),
        root,
        is_free=is_solved & is_free,
        diagonal=None if is_dense else diagonal,
        solve=Partial(solve_least_squares, diagonal),
    )


def minimize_unconstrained(
    problem: EmbeddedProblem, is_active: Array, call: CallContext, solver_options: SolverOptions
) -> LocalMinimum:
    """Finds a differentiable local minimum of ``problem``, if this batch element ``is_active``."""
    start = lax.stop_gradient(problem.start)
    nonconvex_problem = NonconvexProblem(problem.build_objective(), start)
    result = minimize_problem(nonconvex_problem, is_active, call, solver_options)
    last_iterate, status, num_steps, diagonal, grad = save_residuals(
        (result.u, result.status, result.num_steps, result.model.aux.diagonal, result.model.grad)
    )
    is_solved = is_active & has_converged(status)
    u = attach_stationary_derivative(
        lambda u: problem.compute_value_and_grad(u)[1],
        root=jnp.where(is_solved, last_iterate, start),
        is_free=True,
        diagonal=diagonal,
        is_solved=is_solved,
        is_dense=problem.is_dense,
    )
    return LocalMinimum(
        u=u,
        multipliers=u[:0],
        status=status,
        num_steps=num_steps,
        last_iterate=last_iterate,
        residual=grad,
    )
