"""The solve for a regression's coefficients, some of which may be infinite.

A response at a limit of its statistic, such as a count of 0, is best fitted by an infinite entry of
θ. If the coefficients can move toward that without changing the other rows, the solver saturates
those entries. They are then masked, and the rest is solved again. The direction to infinity is in
the null space of the masked problem.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.learning.design_matrix import DesignMatrix, apply_fisher, compute_psi_and_mean
from infogeo_jax.learning.feature_basis import FeatureBasis
from infogeo_jax.numerics.derivatives import compute_gradient, compute_hessian
from infogeo_jax.numerics.krylov import materialize_operator
from infogeo_jax.solvers.affine import AffineSubspace, find_interior_point
from infogeo_jax.solvers.hessian import InverseHessian
from infogeo_jax.solvers.moment_matching import (
    SATURATED_LOGIT,
    MatchResult,
    MomentTarget,
    SolverResult,
    build_differentiable_result,
    run_solver,
)
from infogeo_jax.solvers.null_space import DenseNullSpace, MatrixFreeNullSpace, NullSpace
from infogeo_jax.solvers.options import SolverOptions

# One solve without masks, and the others with fewer masks each.
_MAX_ROUNDS = 8
# The solver stops at the rounding error of a sum over all rows. An entry counts as saturated if its
# weighted residual is below this fraction of that sum.
_SATURATION_TOLERANCE = 1e-9
# In the orthonormal basis, a direction whose Fisher length is below this is null. A direction that
# only one of 1e9 rows determines is longer.
_NULL_LENGTH = 1e-5
# The relative error of the direction to infinity, which the conditioning of the features sets.
_DIRECTION_ERROR = 1e-7
# That bound is far too large for an intercept beside uncentered features. A coefficient moves in
# any case if its term is more than this fraction of the whole displacement of θ.
_MAX_NOISE_FRACTION = 1e-2


@dataclasses.dataclass(frozen=True)
class RegressionProblem:
    """A regression in the coordinates u of ``basis``.

    Attributes:
        family: The family of the responses, of dimension d.
        basis: The orthonormal basis of the features.
        design: The rows, with the features of ``basis``.
        statistics: The sufficient statistics of the responses, shape ``(n, d)``.
        penalty: The strength of the ridge penalty, divided by the total weight.
        is_masked: Which entries of the caller's offset are masks, shape ``(n, d)``.
    """

    family: Family
    basis: FeatureBasis
    design: DesignMatrix
    statistics: Array
    penalty: Array
    is_masked: Array

    @property
    def subspace(self) -> AffineSubspace:
        zeros = jnp.zeros(self.design.coefficient_count, self.penalty.dtype)
        return AffineSubspace(zeros, lambda u: u, zeros.size, is_explicit=self.design.is_dense)

    def compute_penalty(self, u: Array) -> Array:
        return self.penalty * jnp.square(self.basis.to_coefficients(u)).sum() / 2

    def build_target(self) -> MomentTarget:
        """Builds the means that the optimum matches."""
        statistic_scales = self.design.probabilities @ jnp.abs(self.statistics)
        return MomentTarget(
            self.design.average_statistics(self.statistics),
            canceled_magnitudes=jnp.outer(self.basis.canceled_magnitudes, statistic_scales).ravel(),
        )

    def build_coefficient_family(self, reference: Array) -> Family:
        """Builds the exponential family whose θ is u."""
        return Family(
            lambda u: compute_psi_and_mean(self.design, u)[0] + self.compute_penalty(u),
            reference,
            compute_dtype=self.family.compute_dtype,
            check_reference=False,
        )

    def apply_masks(self, signs: Array) -> "RegressionProblem":
        """Saturates each entry of θ whose entry of ``signs`` is nonzero, in that direction."""
        offset = self.design.offset + SATURATED_LOGIT * signs
        return dataclasses.replace(self, design=self.design._replace(offset=offset))

    def stop_gradient(self) -> "RegressionProblem":
        arrays = lax.stop_gradient((self.basis, self.design, self.statistics, self.penalty))
        return RegressionProblem(self.family, *arrays, self.is_masked)

    def compute_residuals(self, displacements: Array) -> Array:
        """Computes t − η for each row, at θ = offset + ``displacements``."""
        compute_mean = functools.partial(compute_gradient, self.design.psi)
        return self.statistics - jax.vmap(compute_mean)(self.design.offset + displacements)


class CoefficientSolution(NamedTuple):
    """The result of ``solve_coefficients``.

    Attributes:
        match: The optimum of the masked problem, in the coordinates u.
        null_space: The null space of that problem.
        thetas: The θ of each row, with its masks, shape ``(n, d)``.
        infinite_signs: ±1 for an infinite coefficient and otherwise 0, shape ``(p, d)``.
    """

    match: MatchResult
    null_space: NullSpace
    thetas: Array
    infinite_signs: Array


def _find_initial_coordinates(problem: RegressionProblem) -> Array:
    """Finds coordinates that put the θ of every row in the domain. They are 0 if 0 does so."""
    family, design = problem.family, problem.design
    product_family = Family(
        lambda thetas: jax.vmap(family.log_partition)(thetas.reshape(-1, family.dim)).sum(),
        jnp.tile(family.reference, len(design.offset)),
        check_reference=False,
    )
    subspace = AffineSubspace(
        design.offset.ravel(),
        lambda u: design.apply_coefficients(u).ravel(),
        design.coefficient_count,
        is_explicit=True,
    )
    deviation = jnp.repeat(problem.basis.is_independent, family.dim).astype(design.offset.dtype)
    # Without the `cond`, XLA would hoist passes over the features out of a loop that never runs.
    return lax.cond(
        reduce_any_across_vmap(~domain.is_in_domain(product_family, subspace.offset)),
        lambda: find_interior_point(product_family, subspace, None, deviation),
        lambda: subspace.origin,
    )


def _take_initial_step(problem: RegressionProblem, start: Array) -> Array:
    """Takes a Newton step as if all rows had one Fisher matrix, unless that does not descend.

    In the orthonormal basis such a step needs no Hessian, which is the main cost of the others.
    """
    design, target = problem.design, problem.build_target().values
    mean_theta = design.probabilities @ (design.offset + design.apply_coefficients(start))
    inverse = InverseHessian.factorize(compute_hessian(design.psi, mean_theta))
    psi = problem.build_coefficient_family(start).log_partition

    def evaluate_and_step(u: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        value, grad = jax.value_and_grad(lambda u: psi(u) - u @ target)(u)
        return u - inverse(grad.reshape(-1, problem.family.dim).T).T.ravel(), (u, value)

    _, (points, values) = lax.scan(evaluate_and_step, start, length=2)
    return jnp.where(jnp.isfinite(values[1]) & (values[1] < values[0]), points[1], start)


def _find_null_space(problem: RegressionProblem, signs: Array) -> NullSpace:
    """Finds the null space of a constant ``problem``, with its own masks and ``signs``."""
    family, design = problem.family, problem.design
    zeros = problem.subspace.origin
    is_masked = problem.is_masked
    thetas = jnp.where(is_masked, design.offset, family.reference[None] + SATURATED_LOGIT * signs)
    apply_penalty = jax.grad(problem.compute_penalty)

    def apply_masked_fisher(v: Array) -> Array:
        return apply_fisher(design._replace(offset=thetas), zeros, v) + apply_penalty(v)

    if not design.is_dense:
        return MatrixFreeNullSpace.from_mean_function(apply_masked_fisher, zeros)

    # Without masks, all rows have one Fisher matrix, so the features need not be read again.
    row_fisher = compute_hessian(design.psi, family.reference)

    def apply_unmasked_fisher(v: Array) -> Array:
        penalty_term = apply_penalty(v)
        is_independent = problem.basis.is_independent[:, None]
        rows = is_independent * (v - penalty_term).reshape(-1, family.dim)
        return (rows @ row_fisher).ravel() + penalty_term

    unmasked = materialize_operator(apply_unmasked_fisher, zeros)
    matrix = lax.cond(
        reduce_any_across_vmap(is_masked | (signs != 0)),
        lambda: materialize_operator(apply_masked_fisher, zeros),
        lambda: unmasked,
    )
    # Scaling by the masked diagonal would amplify the noise of a column that only masked rows use.
    return DenseNullSpace.from_matrix(zeros, matrix, jnp.diagonal(unmasked), _NULL_LENGTH)


def _find_saturated_entries(problem: RegressionProblem, residuals: Array) -> Array:
    """Returns −1 or 1 for an entry whose mean has reached the lower or upper limit, else 0."""
    family, statistics = problem.family, problem.statistics
    probabilities = problem.design.probabilities[:, None]

    def compute_limit(displacement: Array) -> Array:
        mean = compute_gradient(
            problem.design.psi, family.reference + SATURATED_LOGIT * displacement
        )
        return jnp.where(displacement != 0, mean, 0).sum()

    # The limits come from ψ, so that a family need not declare its `boundary`.
    unit_vectors = np.eye(family.dim, dtype=statistics.dtype)
    limits = jax.vmap(compute_limit)(jnp.concatenate([-unit_vectors, unit_vectors]))
    lowest, highest = jnp.split(limits[None], 2, axis=1)
    signs = jnp.where(statistics == lowest, -1, statistics == highest)
    scale = jnp.maximum((probabilities * jnp.abs(statistics)).sum(), 1)
    is_saturated = probabilities * jnp.abs(residuals) <= _SATURATION_TOLERANCE * scale
    is_saturated &= (probabilities > 0) & ~problem.is_masked
    return jnp.where(is_saturated, signs, 0).astype(statistics.dtype)


def _center_direction(problem: RegressionProblem, direction: Array) -> Array:
    """Subtracts each row's median if θ has a free constant, so that the fewest entries move."""
    if problem.family.dim == 1:
        return direction
    row_fisher = compute_hessian(problem.design.psi, problem.family.reference)
    has_free_constant = jnp.abs(row_fisher.sum()) <= _NULL_LENGTH**2 * jnp.trace(row_fisher)
    return direction - has_free_constant * jnp.median(direction, 1, keepdims=True)


def _select_receding_entries(problem: RegressionProblem, signs: Array, direction: Array) -> Array:
    """Keeps the entries of ``signs`` whose mean tends to its limit along ``direction``."""
    displacements = problem.design.apply_coefficients(direction)
    # The sign of a displacement does not tell, because logits have a free constant.
    family = problem.family
    at_reference = problem.design._replace(offset=jnp.zeros_like(signs) + family.reference[None])
    problem = dataclasses.replace(problem, design=at_reference)
    before = problem.compute_residuals(jnp.zeros_like(displacements))
    after = problem.compute_residuals(displacements)
    return jnp.where(jnp.abs(after) < (1 - 1e3 * _DIRECTION_ERROR) * jnp.abs(before), signs, 0)


class _RoundState(NamedTuple):
    num_rounds: Array
    is_running: Array
    signs: Array  # The masks of the next round, or of the last one once it is not running.
    unmasked: SolverResult  # The result of the first round.
    result: SolverResult
    null_space: DenseNullSpace | None
    direction: Array


def _run_rounds(
    problem: RegressionProblem, start: Array, call: CallContext, solver_options: SolverOptions
) -> _RoundState:
    """Solves the constant ``problem`` until its masks are exactly those of a ray to infinity."""
    target = problem.build_target()

    def run_round(state: _RoundState) -> _RoundState:
        null_space = _find_null_space(problem, state.signs)
        family = problem.apply_masks(state.signs).build_coefficient_family(start)
        round_call = dataclasses.replace(call, is_valid=call.is_valid & state.is_running)
        remaining_steps = solver_options.step_limit - state.result.num_steps
        options = solver_options._replace(max_steps=remaining_steps)
        result = run_solver(
            family, problem.subspace, target, start, null_space, round_call, options
        )
        is_first = state.num_rounds == 0
        unmasked = optax.tree.where(is_first, result, state.unmasked)

        def update_masks() -> tuple[Array, Array]:
            residuals = problem.compute_residuals(problem.design.apply_coefficients(result.u))
            direction = null_space.project_vector(unmasked.u)
            receding = _select_receding_entries(problem, state.signs, direction)

            saturated = _find_saturated_entries(problem, residuals)
            return jnp.where(is_first, saturated, receding), direction

        is_failed = (result.status != Status.SUCCESS) & (result.status != Status.INVALID_INPUT)
        needs_masks = state.is_running & (is_failed | ~is_first)
        signs, direction = lax.cond(
            reduce_any_across_vmap(needs_masks), update_masks, lambda: (state.signs, 0 * start)
        )
        next_state = _RoundState(
            num_rounds=state.num_rounds + 1,
            is_running=needs_masks & (signs != state.signs).any() & signs.any(),
            signs=jnp.where(needs_masks, signs, state.signs),
            unmasked=unmasked,
            result=result._replace(num_steps=state.result.num_steps + result.num_steps),
            null_space=null_space if isinstance(null_space, DenseNullSpace) else None,
            direction=direction,
        )
        return optax.tree.where(state.is_running, next_state, state)

    def should_continue(state: _RoundState) -> Array:
        return reduce_any_across_vmap(state.is_running & (state.num_rounds < _MAX_ROUNDS))

    zero, is_dense = jnp.int32(0), problem.design.is_dense
    signs = jnp.zeros_like(problem.statistics)
    result = SolverResult(start, zero, zero, start > 0, None if is_dense else start)
    null_space = DenseNullSpace.create_empty(start) if is_dense else None
    initial_state = _RoundState(zero, jnp.asarray(True), signs, result, result, null_space, start)
    return lax.while_loop(should_continue, run_round, initial_state)


def _find_infinite_signs(problem: RegressionProblem, direction: Array) -> Array:
    """Returns the sign of each coefficient that moves along ``direction`` beyond rounding error."""
    basis = problem.basis
    velocities = _center_direction(problem, basis.to_coefficients(direction))
    row_norms = jnp.ones(1) if basis.transform is None else jnp.linalg.norm(basis.transform, axis=1)
    relative_errors = jnp.minimum(_DIRECTION_ERROR * row_norms, _MAX_NOISE_FRACTION / basis.norms)
    errors = jnp.linalg.norm(direction) * relative_errors[:, None]
    return jnp.where(jnp.abs(velocities) > errors, jnp.sign(velocities), 0)


def solve_coefficients(
    problem: RegressionProblem, call: CallContext, solver_options: SolverOptions
) -> CoefficientSolution:
    """Maximizes the penalized likelihood, with implicit derivatives."""
    constant_problem = problem.stop_gradient()
    start = _find_initial_coordinates(constant_problem)
    if problem.design.is_dense:
        start = _take_initial_step(constant_problem, start)
    rounds = save_residuals(_run_rounds(constant_problem, start, call, solver_options))
    is_masked = rounds.signs.any()
    has_weight = problem.design.probabilities[:, None] > 0
    status = select_status(
        [
            # The solver found the likelihood flat toward infinity, but no ray explains that.
            (~is_masked & (rounds.unmasked.status == Status.BOUNDARY), Status.NOT_CONVERGED),
            (~is_masked, rounds.unmasked.status),
            (rounds.is_running | (rounds.result.status == Status.BOUNDARY), Status.NOT_CONVERGED),
            (rounds.result.status != Status.SUCCESS, rounds.result.status),
            # The data are completely separated, so no row determines any coefficient.
            (((rounds.signs != 0) | ~has_weight).all(), Status.NO_SOLUTION),
        ],
        Status.BOUNDARY,
    )

    null_space = rounds.null_space or _find_null_space(constant_problem, rounds.signs)
    masked = problem.apply_masks(rounds.signs)
    match = build_differentiable_result(
        masked.build_coefficient_family(start),
        problem.subspace,
        problem.build_target(),
        null_space,
        rounds.result._replace(status=status),
    )
    thetas = masked.design.offset + problem.design.apply_coefficients(match.theta)
    infinite_signs = is_masked * _find_infinite_signs(constant_problem, rounds.direction)
    return CoefficientSolution(match, null_space, thetas, infinite_signs)
