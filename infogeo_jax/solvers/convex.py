"""The convex problem behind most solves, with its Newton step and its termination tests.

The problem is to minimize potential(u) − u·target, that is, to find where the gradient of the
potential, which is a mean, equals the target. ``docs/accuracy.md`` summarizes the tests.
"""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.trees import zeros_like_result
from infogeo_jax._jax.types import ArrayFn, Numeric
from infogeo_jax.core.context import ROUNDING_BY_ITEMSIZE
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.numerics.derivatives import (
    compute_gradient,
    compute_second_derivative,
    compute_value_and_gradient,
)
from infogeo_jax.numerics.linalg import Cholesky
from infogeo_jax.numerics.reductions import dot, is_true_elementwise, reduce_elementwise
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.boundary import (
    BoundaryPoint,
    compute_boundary_step,
    is_optimal_on_boundary,
    was_step_blocked,
)
from infogeo_jax.solvers.hessian import (
    DenseHessian,
    HessianOperator,
    InverseHessian,
    build_hessian_operator,
    get_minimum_ridge,
)
from infogeo_jax.solvers.newton import compute_max_step_size, compute_min_curvature
from infogeo_jax.solvers.problem import (
    Problem,
    QuadraticModel,
    TerminationState,
)

# A gradient within this many rounding errors of its terms counts as 0.
_NOISE_FACTOR = 16
# Below this Newton decrement, a step barely changes the distribution.
_SMALL_DECREMENT = 1e-2
# The test for unboundedness drops the components of a step below this fraction of the largest,
# each measured relative to its maximum step size.
_NEGLIGIBLE_STEP_RATIO = 1e-3
# The relative error that the same test allows in a slope.
_SECANT_TOLERANCE = 1e-2
# The curvature counts as stable if rounding the target changes it by at most this fraction.
_MAX_CURVATURE_CHANGE = 0.25
# If rounding the target shifts the optimum by less than this, the curvature needs no test.
_SHIFT_TOLERANCE = 1e-5
# In units of `reference_scale`. A solve that ends on a longer step was not converging
# quadratically.
_LONG_STEP = 1e-2
# Above this effect of rounding, a long step indicates ill-conditioning and not a boundary.
_NEARLY_SINGULAR_THRESHOLD = 1e-4
# In nats. The objective has leveled off if it changes by less than this.
_NEGLIGIBLE_DECREASE = 1e-6
# The relative residual of a matrix-free step is the scaled gradient's norm, clipped to this range,
# so that steps are cheap far from the optimum and accurate near it.
_MIN_KRYLOV_TOLERANCE = 1e-4
_MAX_KRYLOV_TOLERANCE = 0.1
# A bound on the third derivatives of ψ in the Fisher metric, for the check of the last step.
_NONLINEARITY = 100


class ConvexAux(NamedTuple):
    """The state of a ``ConvexProblem`` at one iterate.

    Attributes:
        diagonal: The Hessian's diagonal, or its estimate; 0 for coordinates that are not free.
        zero_target_scale: The magnitude that sets the noise level of a target of 0, fixed at the
            first iterate and −1 before. Such a target has no rounding error of its own, so the
            solver would otherwise follow a vanishing probability indefinitely.
        target_noise: The part of the gradient's error that comes from rounding the target.
        rounding_effect: The change in the curvature along u that rounding errors can cause.
        orthant: The result of ``ConvexProblem.select_orthant``.
        inverse: The factorized Hessian, or None unless the problem ``has_factorization``.
        step_endpoint: u plus the full step, which shows how much the line search shortened it.
        is_boundary_step: Whether the step was redirected along the boundary of the domain.
    """

    diagonal: Array
    zero_target_scale: Array
    target_noise: Array
    rounding_effect: Array
    orthant: Array | None
    inverse: InverseHessian | None
    step_endpoint: Array
    is_boundary_step: Array


type ConvexModel = QuadraticModel[ConvexAux]


class HessianSolveFn(Protocol):
    """``HessianOperator.solve``, with its minimum diagonal, tolerance and noise already bound."""

    def __call__(self, rhs: Array, is_free: Array, *, ridge: Numeric = 0) -> Array: ...


@dataclasses.dataclass(frozen=True)
class ConvexProblem(Problem[ConvexAux]):
    """Minimizes ψ(subspace.to_theta(u)) − u·target over the free entries of u.

    Attributes:
        psi: The log-partition function.
        subspace: The affine subspace of natural parameters, with k coordinates.
        target: The means to match, shape ``(k,)``.
        start: The initial guess, shape ``(k,)``.
        is_free: The coordinates to solve for, shape ``(k,)``. The others stay at ``start``.
        reference_scale: Each coordinate's length scale at the family's reference, shape ``(k,)``.
        rounding: The relative precision in which the target was given.
        inconsistency: The relative disagreement between linearly dependent entries of the target.
        canceled_magnitudes: The magnitudes of the terms that canceled in each entry of the target,
            whose rounding errors it keeps, or None.
        should_refine: Whether to refine the factorization of an ill-conditioned Hessian.
    """

    psi: ArrayFn
    subspace: AffineSubspace
    target: Array
    start: Array
    is_free: Array
    reference_scale: Array
    rounding: float
    inconsistency: Numeric
    canceled_magnitudes: Array | None
    should_refine: bool

    @property
    def has_factorization(self) -> bool:
        """Whether each model stores the factorized Hessian."""
        return self.subspace.is_dense

    def evaluate_potential(self, u: Array) -> Array:
        return self.psi(self.subspace.to_theta(u))

    def is_in_domain(self, u: Array) -> Array:
        return jnp.isfinite(self.evaluate_potential(u))

    def _add_canceled_terms(self, magnitudes: Array) -> Array:
        canceled = self.canceled_magnitudes
        return magnitudes if canceled is None else magnitudes + canceled

    def _estimate_theta_noise(self, u: Array) -> Array:
        """Estimates the Fisher length of the error in θ from the terms that cancel in the basis."""
        magnitudes = self._add_canceled_terms(jnp.zeros_like(u))
        return _NOISE_FACTOR * np.finfo(u.dtype).eps * dot(jnp.abs(u), magnitudes)

    def select_orthant(self, u: Array, mean: Array) -> Array | None:
        """Returns the signs to which the next step restricts u, or None for no restriction."""
        return None

    def get_active_target(self, orthant: Array | None) -> tuple[Array, Array]:
        """Returns the target that applies in ``orthant``, and which coordinates are free there."""
        return self.target, self.is_free

    def evaluate_objective(self, u: Array, model: ConvexModel) -> Array:
        target, is_free = self.get_active_target(model.aux.orthant)
        u = jnp.where(is_free, u, lax.stop_gradient(u))
        value = self.evaluate_potential(u) - dot(u, target)
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    def apply_step(self, u: Array, step: Array, model: ConvexModel) -> Array:
        return jnp.where(self.is_free, u + step, u)

    def create_initial_model(self) -> ConvexModel:
        u = self.start
        zeros = jnp.zeros_like(u)
        inverse = None
        if self.has_factorization:
            matrix = jnp.outer(zeros, zeros)
            factor = zeros_like_result(Cholesky.factorize, matrix)
            inverse = InverseHessian(zeros, factor, matrix if self.should_refine else None)
        aux = ConvexAux(
            diagonal=zeros,
            zero_target_scale=zeros - 1,
            target_noise=zeros,
            rounding_effect=zeros[0],
            orthant=self.select_orthant(u, zeros),
            inverse=inverse,
            step_endpoint=u,
            is_boundary_step=jnp.asarray(False),
        )
        return QuadraticModel.create_initial(u, aux)

    def compute_quadratic_model(
        self, u: Array, previous: ConvexModel, is_running: Array
    ) -> ConvexModel:
        def compute_mean_and_potential(u: Array) -> tuple[Array, Array]:
            potential, eta = compute_value_and_gradient(self.psi, self.subspace.to_theta(u))
            return self.subspace.apply_transpose(eta), potential

        mean, operator, potential = jax.linearize(compute_mean_and_potential, u, has_aux=True)
        last_diagonal = previous.aux.diagonal
        diagonal_guess = jnp.where(last_diagonal > 0, last_diagonal, self.reference_scale**-2)
        diagonal_guess = jnp.where(self.is_free, diagonal_guess, 0)
        hessian = build_hessian_operator(
            operator, diagonal_guess, self.subspace.is_dense, is_running
        )
        orthant = self.select_orthant(u, mean)
        target, is_free = self.get_active_target(orthant)
        grad = jnp.where(is_free, mean - target, 0)

        # The gradient's rounding error has one part from the target and one from u.
        diagonal = jnp.where(self.is_free, jnp.maximum(hessian.diagonal, 0), 0)
        width = jnp.minimum(self.reference_scale, lax.rsqrt(diagonal))
        mean_scale = diagonal * width
        zero_target_scale = previous.aux.zero_target_scale
        zero_target_scale = jnp.where(zero_target_scale < 0, mean_scale, zero_target_scale)
        target_scale = jnp.where(target == 0, zero_target_scale, jnp.abs(target))
        relative_noise = _NOISE_FACTOR * np.finfo(u.dtype).eps
        target_noise = relative_noise * (self._add_canceled_terms(target_scale) + mean_scale)
        target_noise += self.inconsistency * self._add_canceled_terms(jnp.abs(target))
        noise = target_noise + relative_noise * hessian.estimate_term_magnitudes(u)
        if self.rounding and self.canceled_magnitudes is not None:
            # A vanishing mean keeps its initial noise level here too.
            deviation = jnp.where(target == 0, 1 / self.reference_scale, jnp.sqrt(diagonal))
            noise += self._estimate_theta_noise(u) * deviation

        min_curvature = compute_min_curvature(grad, u, self.reference_scale)
        if self.has_factorization:
            assert isinstance(hessian, DenseHessian)
            matrix = hessian.matrix
            inverse = DenseHessian(matrix, operator if self.should_refine else None).factorize(
                is_free, min_curvature
            )
            newton_step = -inverse(grad)
            last_step = previous.step - (previous.aux.step_endpoint - u)
            is_blocked = previous.aux.is_boundary_step | was_step_blocked(previous, last_step, grad)
            is_blocked &= is_running

            def redirect_step() -> tuple[Array, Array]:
                point = BoundaryPoint(u, grad, matrix, min_curvature, self.is_free, last_step)
                return compute_boundary_step(self.is_in_domain, point, newton_step, is_blocked)

            step, is_boundary_step = lax.cond(
                reduce_any_across_vmap(is_blocked), redirect_step, lambda: (newton_step, is_blocked)
            )
        else:
            inverse = None
            scaled_squares = jnp.where(grad == 0, 0, grad**2 / jnp.maximum(diagonal, min_curvature))
            grad_norm = scaled_squares.sum() ** 0.5
            solve = functools.partial(
                hessian.solve,
                min_diagonal=min_curvature,
                tolerance=jnp.clip(grad_norm, _MIN_KRYLOV_TOLERANCE, _MAX_KRYLOV_TOLERANCE),
                noise=target_noise,
            )
            active_grad = jnp.where(is_running, grad, 0)
            newton_step = self.compute_newton_step(
                u, active_grad, hessian, solve, orthant, grad_norm
            )
            step = newton_step
            is_boundary_step = previous.aux.is_boundary_step

        if self.should_refine:
            rounding_effect = dot(jnp.abs(u), target_noise)
        else:
            # The Hessian's ridge stands for the rounding error of its entries.
            ridge = get_minimum_ridge(u.size if self.has_factorization else 1, u.dtype)
            rounding_effect = ridge * reduce_elementwise(lambda u, h: u * h * u, u, diagonal)
        aux = ConvexAux(
            diagonal=diagonal,
            zero_target_scale=zero_target_scale,
            target_noise=target_noise,
            rounding_effect=rounding_effect,
            orthant=orthant,
            inverse=inverse,
            step_endpoint=u + step,
            is_boundary_step=is_boundary_step,
        )
        model = QuadraticModel(
            value=potential - dot(u, target),
            grad=grad,
            step=step,
            decrement=jnp.sqrt(jnp.abs(dot(grad, newton_step))),
            length_scale=width,
            grad_noise=noise,
            aux=aux,
        )
        if self.has_factorization:
            return model
        # The step of a finished batch element was not solved for, so it keeps its last model.
        return optax.tree.where(is_running, model, previous)

    def compute_newton_step(
        self,
        u: Array,
        grad: Array,
        hessian: HessianOperator,
        solve: HessianSolveFn,
        orthant: Array | None,
        grad_norm: Array,
    ) -> Array:
        """Computes the Newton step of a problem that stores no factorization.

        Args:
            u: The current iterate.
            grad: The gradient at ``u``, or 0 for a finished batch element.
            hessian: The Hessian at ``u``.
            solve: Solves a linear system in ``hessian``.
            orthant: The result of ``select_orthant``.
            grad_norm: The norm of the gradient after scaling the Hessian to a unit diagonal.
        """
        return -solve(grad, self.is_free)

    def check_convergence(
        self, u: Array, model: ConvexModel, previous: ConvexModel, tolerance: float
    ) -> tuple[Array, Array]:
        # The rounding error of u explains a large gradient only along directions of high curvature.
        is_noise_plausible = (model.decrement < _SMALL_DECREMENT) | _is_singular(model, threshold=1)
        is_at_noise_level = _is_grad_within(model, model.aux.target_noise) | (
            _is_grad_within(model, model.grad_noise) & is_noise_plausible
        )
        is_stagnant = model.decrement >= previous.decrement / 2
        is_solved = self._is_step_small(u, model.step, model.decrement, tolerance)
        if not self.subspace.is_dense:
            # Rounding can make a target on the boundary slightly infeasible. Matrix-free steps then
            # make no further progress.
            float32_rounding = ROUNDING_BY_ITEMSIZE[np.float32().itemsize]
            is_met = self.is_target_met(model, min(self.rounding, float32_rounding))
            is_slow = model.decrement >= 0.9 * previous.decrement
            is_solved |= is_met & (is_slow & self._is_approaching_boundary(u, model))
        is_solved |= is_at_noise_level & is_stagnant
        if self.subspace.is_dense or model.aux.orthant is not None:
            return is_solved, is_at_noise_level
        is_optimal = self._is_approaching_boundary(u, model)
        is_optimal |= lax.cond(
            reduce_any_across_vmap((is_solved | is_at_noise_level) & ~is_optimal),
            lambda: self._is_optimal_after_step(u, model, tolerance),
            lambda: is_optimal,
        )
        return is_solved & is_optimal, is_at_noise_level & is_optimal

    def _is_step_small(
        self, u: Array, step: Array, fisher_length: Array, tolerance: float
    ) -> Array:
        """Returns whether ``step`` is within ``tolerance``, both in the Fisher metric and in u.

        The first test alone would stop in a flat tail, where a long step has a small Fisher length.
        """

        def is_entry_small(step: Array, u: Array, scale: Array) -> Array:
            return jnp.abs(step) <= tolerance * (scale + jnp.abs(u) / 100)

        is_small = is_true_elementwise(is_entry_small, step, u, self.reference_scale)
        return is_small & (fisher_length <= tolerance)

    def _is_approaching_boundary(self, u: Array, model: ConvexModel) -> Array:
        """Returns whether the step is long in u but barely decreases the objective."""
        is_long = ~self._is_step_small(u, model.step, jnp.zeros_like(model.decrement), _LONG_STEP)
        is_nearly_singular = _is_singular(model, _NEARLY_SINGULAR_THRESHOLD)
        return is_long & (model.decrement < _SMALL_DECREMENT) & ~is_nearly_singular

    def compute_input_error(self, model: ConvexModel, rounding: float | None = None) -> Array:
        """Computes the target's absolute error at the relative precision ``rounding``."""
        target, _ = self.get_active_target(model.aux.orthant)
        return (rounding or self.rounding) * self._add_canceled_terms(jnp.abs(target))

    def is_target_met(self, model: ConvexModel, rounding: float | None = None) -> Array:
        """Returns whether the target is met to the precision ``rounding``, by default its own."""
        return _is_grad_within(model, self.compute_input_error(model, rounding) + model.grad_noise)

    def is_unbounded(self, u: Array, model: ConvexModel) -> Array:
        """Returns whether the objective still decreases extremely far along the step.

        By convexity, it then decreases all the way there.
        """
        relative_step = jnp.abs(model.step) / compute_max_step_size(u, self.reference_scale)
        is_significant = relative_step > _NEGLIGIBLE_STEP_RATIO * relative_step.max()
        direction = jnp.where(is_significant, model.step / relative_step.max(), 0)
        distance = np.finfo(u.dtype).max ** 0.2
        distant_u = u + distance * direction
        value, slope = jax.jvp(
            lambda u: self.evaluate_objective(u, model), (distant_u,), (direction,)
        )
        # A target that is infeasible only by its input error is approached before it is rejected.
        input_error = jnp.where(self.is_target_met(model), 0, self.compute_input_error(model))
        slope_error = dot(jnp.abs(direction), model.aux.target_noise + input_error)
        # Terms of ψ may cancel that far out. A true slope is the limit of the secants, and is no
        # steeper than the one at u.
        is_linear = jnp.abs(value / distance - slope) <= slope_error - _SECANT_TOLERANCE * slope
        is_convex = slope >= dot(model.grad, direction) - slope_error + _SECANT_TOLERANCE * slope
        return is_linear & is_convex & (slope < -slope_error)

    def _estimate_optimum_shift(
        self, termination: TerminationState[ConvexAux]
    ) -> tuple[Array, Array]:
        """Estimates how far rounding the target could shift the optimum.

        Returns:
            The shift in u, and the objective's second derivative along it.
        """
        u, aux = termination.u, termination.model.aux
        if aux.inverse is not None:
            # One inverse iteration from a generic vector selects the signs that shift u the most.
            probe = np.cos(1.0 + 2 * np.arange(u.size)).astype(u.dtype) * aux.target_noise
            perturbation = aux.target_noise * jnp.sign(aux.inverse(probe))
            shift = aux.inverse(perturbation)
            return shift, dot(perturbation, shift)
        # Without a factorization, that would cost two more solves. An optimum at infinity lies
        # along the last step, or along u if the distribution collapses, so only that is tested.
        is_long = jnp.abs(termination.last_step) > _LONG_STEP * self.reference_scale
        may_collapse = dot(jnp.abs(u), aux.target_noise) > _NEARLY_SINGULAR_THRESHOLD
        direction = jnp.where(may_collapse, u, jnp.where(is_long, termination.last_step, 0))
        curvature = compute_second_derivative(self.evaluate_potential, u, direction)
        slope_noise = dot(aux.target_noise, jnp.abs(direction))
        step_size = jnp.where(curvature > 0, jnp.minimum(slope_noise / curvature, 1), may_collapse)
        return step_size * direction, step_size**2 * curvature

    def _check_sensitivity(self, termination: TerminationState[ConvexAux]) -> tuple[Array, Array]:
        """Tests whether the optimum is finite, or only appears so because of rounding.

        If the true optimum is at infinity, the curvature changes within the shift that rounding the
        target can cause. Where the objective has leveled off there, some outcomes have probability
        0. Where it has not, the distribution is collapsing.

        Returns:
            Whether the optimum is stable under that rounding, and whether the objective has
            leveled off.
        """
        u, model = termination.u, termination.model
        aux = model.aux
        eps = np.finfo(u.dtype).eps
        shift, curvature = self._estimate_optimum_shift(termination)
        is_singular = _is_singular(model, eps**0.25)
        is_shift_small = self._is_step_small(u, shift, curvature**0.5, _SHIFT_TOLERANCE)
        if self.has_factorization:
            is_shift_small &= ~is_singular  # The ridge makes the shift an underestimate.

        def check_curvature(u: Array, shift: Array) -> Array:
            shifted_curvature = compute_second_derivative(
                lambda u: self.evaluate_objective(u, model), u + shift, shift
            )
            change = jnp.abs(shifted_curvature - curvature)
            return is_shift_small | (change <= _MAX_CURVATURE_CHANGE * curvature)

        is_curvature_stable = lax.cond(
            reduce_any_across_vmap(~is_shift_small),
            check_curvature,
            lambda *_: is_shift_small,
            u,
            shift,
        )
        if aux.inverse is not None:
            is_flat = aux.inverse.scale == 0
        else:
            mean_change = aux.diagonal * self.reference_scale * _MAX_CURVATURE_CHANGE
            is_flat = mean_change <= aux.target_noise
        _, is_free = self.get_active_target(aux.orthant)
        has_flat_coordinate = (is_free & is_flat).any()
        has_leveled_off = (curvature < max(_NEGLIGIBLE_DECREASE, 1e3 * eps)) & ~is_singular
        return is_curvature_stable & ~has_flat_coordinate, has_leveled_off

    def _is_optimal_after_step(self, u: Array, model: ConvexModel, tolerance: float) -> Array:
        """Returns whether the gradient that a matrix-free step leaves is negligible.

        A Krylov method leaves the part along a direction whose curvature it has not resolved. Its
        step is then short, although the optimum is far away.
        """
        objective = functools.partial(self.evaluate_objective, model=model)
        next_u, diagonal = u + model.step, model.aux.diagonal
        grad = compute_gradient(objective, next_u)
        direction = jnp.where(diagonal > 0, grad / diagonal, 0)
        slope = dot(grad, direction) - dot(model.aux.target_noise, jnp.abs(direction))
        curvature = compute_second_derivative(objective, next_u, direction)
        u_noise = _NOISE_FACTOR * np.finfo(u.dtype).eps * jnp.sqrt(dot(u * diagonal, u))
        max_distance = tolerance * (_MAX_KRYLOV_TOLERANCE + _NONLINEARITY * tolerance)
        max_distance += u_noise + self._estimate_theta_noise(u)
        return slope <= max_distance * jnp.sqrt(jnp.maximum(curvature, 0))

    def get_status(self, termination: TerminationState[ConvexAux]) -> Array:
        u, model, _, converged, is_unbounded = termination
        is_stable, has_leveled_off = self._check_sensitivity(termination)
        is_nearly_feasible = self.is_target_met(model) & (model.decrement < 0.1)
        is_on_boundary = is_optimal_on_boundary(
            self.is_in_domain, u, model, model.aux.diagonal, is_stalled=~converged & ~is_unbounded
        )
        # The distribution has collapsed only if rounding the target could make it infeasible.
        # Otherwise the Hessian may merely be too ill-conditioned.
        target_effect = dot(jnp.abs(u), model.aux.target_noise + self.compute_input_error(model))
        has_collapsed = converged & (target_effect > _NEARLY_SINGULAR_THRESHOLD)
        cases = [
            (is_unbounded & is_nearly_feasible, Status.BOUNDARY),
            (is_unbounded, Status.NO_SOLUTION),
            (converged & self._is_approaching_boundary(u, model), Status.BOUNDARY),
            (converged & is_stable, Status.SUCCESS),
            (converged & ~is_stable & has_leveled_off, Status.BOUNDARY),
            ((has_collapsed & ~is_stable) | is_on_boundary, Status.NO_SOLUTION),
        ]
        return select_status(cases, Status.NOT_CONVERGED)


def _is_grad_within(model: ConvexModel, bounds: Array) -> Array:
    """Returns whether every entry of the gradient is at most its bound in magnitude."""
    return is_true_elementwise(lambda grad, bound: jnp.abs(grad) <= bound, model.grad, bounds)


def _is_singular(model: ConvexModel, threshold: float) -> Array:
    """Returns whether rounding can change the curvature along u by more than ``threshold``."""
    return model.aux.rounding_effect > threshold
