"""Expectation–maximization for a mixture, as a problem for the solve loop.

A mixture's label and observation together follow an exponential family. With k components of
dimension d, both of its coordinate systems are arrays of shape ``(k, 1 + d)``:

- ``sums``, its mean parameters: each component's weight, then its weighted statistics.
- ``parameters``, its natural parameters: each component's log weight minus ψ(θ), then its θ.

The inner product of a change in one with the change in the other is a squared Fisher length.

A solver step is two EM iterations, an extrapolation from them as in Varadhan and Roland's SQUAREM,
and a third iteration.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from infogeo_jax._jax.blocks import sum_blocks
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.numerics.special.elementary import log
from infogeo_jax.solvers.moment_matching import SATURATED_LOGIT, MomentTarget, match_family
from infogeo_jax.solvers.newton import scale_by_newton
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.problem import Problem, QuadraticModel, TerminationState

# The number of rows that stay in the cache between the two matrix products of an E-step.
BLOCK_SIZE = 4096
# A component of smaller weight is dropped, because that weight is near the rounding error of 1.
_MIN_WEIGHT = 1e-14
# A component has collapsed once its log density has this rounding error, in nats.
_MAX_LOG_DENSITY_ERROR = 1e-3
# In units of eps: the allowance for the rounding error of a sum over the data.
_ROUNDING_FACTOR = 1e3
# The limit on the extrapolation grows by this factor when it is reached, and shrinks on a failure.
_STEP_SIZE_GROWTH = 4
# A dropped component's logit is this many times a mask, so it is below that of any masked outcome.
_DROPPED_LOGIT_FACTOR = 2**20
# A lower limit than the default, since the M-step solves again in every iteration.
_M_STEP_OPTIONS = SolverOptions(max_steps=200)


def run_e_step(statistics: Array, probabilities: Array, parameters: Array) -> tuple[Array, Array]:
    """Runs an E-step, a block of observations at a time.

    Args:
        statistics: One row (1, t(x)) for each observation, shape ``(n, 1 + d)``.
        probabilities: The observations' normalized weights, shape ``(n,)``.
        parameters: The mixture's natural parameters, shape ``(k, 1 + d)``.

    Returns:
        The mean log-likelihood without log h, and the sums, shape ``(k, 1 + d)``.
    """

    def sum_block(probabilities: Array, statistics: Array) -> tuple[Array, Array]:
        logits = parameters @ statistics.T
        max_logits = lax.stop_gradient(logits.max(0))
        densities = jnp.exp(logits - max_logits[None])
        totals = densities.sum(0)
        log_likelihood = probabilities @ (max_logits + log(totals))
        weighted_responsibilities = densities * (probabilities / totals)[None]
        return log_likelihood, weighted_responsibilities @ statistics

    return sum_blocks(sum_block, probabilities, statistics, BLOCK_SIZE)


def build_mixture_parameters(
    family: Family, log_weights: Array, thetas: Array, is_retained: Array
) -> Array:
    """Builds the natural parameters, with weight 0 for a component unless it ``is_retained``."""
    intercepts = log_weights - jax.vmap(family.log_partition)(thetas)
    dropped_logit = -domain.get_infinity_surrogate(intercepts.dtype) * _DROPPED_LOGIT_FACTOR
    return jnp.column_stack([jnp.where(is_retained, intercepts, dropped_logit), thetas])


def _evaluate_guess(family: Family, eta: Array, scale: Array) -> tuple[Array, Array]:
    """Returns ``family.guess(eta)``, and whether its means equal ``eta`` up to rounding.

    ``scale`` is the typical magnitude of each statistic, which sets the absolute tolerance.
    """
    assert family.guess is not None
    guess = domain.replace_infinities(family, jnp.asarray(family.guess(eta), eta.dtype))
    guess = jnp.where(domain.is_masked(family, guess) & (guess > 0), SATURATED_LOGIT, guess)
    error = jnp.abs(compute_gradient(family.log_partition, guess) - eta)
    tolerance = np.finfo(eta.dtype).eps ** (2 / 3) * (jnp.abs(eta) + scale)
    return guess, domain.is_in_domain(family, guess) & (error <= tolerance).all()


def _run_m_step(
    family: Family, sums: Array, is_active: Array, call: CallContext
) -> tuple[Array, Array]:
    """Finds the θ of each component from ``sums``, unless the batch element is not ``is_active``.

    Returns:
        The θs, shape ``(k, d)``, and whether each component is retained. One whose θ does not exist
        or has collapsed is dropped, and gets the family's reference.
    """
    eps = np.finfo(sums.dtype).eps
    pooled_sums = sums.sum(0, keepdims=True)
    _, upper_limits = domain.get_statistic_limits(family, sums.dtype)
    scale = jnp.abs(sums[:, 1:]).sum(0)

    def compute_eta(component_sums: Array) -> Array:
        eta = component_sums[1:] / component_sums[0]
        # The solver recognizes a mean on the boundary only if it equals the limit exactly.
        is_at_limit = jnp.abs(eta - upper_limits) <= _ROUNDING_FACTOR * eps * jnp.abs(eta)
        return jnp.where(is_at_limit, upper_limits, eta)

    def solve_theta(eta: Array, is_active: Array) -> tuple[Array, Array]:
        component_call = dataclasses.replace(call, is_valid=is_active)
        match = match_family(family, MomentTarget(eta), component_call, _M_STEP_OPTIONS)
        return match.centered_theta, match.converged

    def is_well_conditioned(theta: Array, eta: Array) -> Array:
        return jnp.abs(theta) @ jnp.abs(eta) * eps < _MAX_LOG_DENSITY_ERROR

    def is_valid_guess(theta: Array, eta: Array) -> Array:
        return domain.is_in_domain(family, theta) & is_well_conditioned(theta, eta)

    is_active &= sums[:, 0] > _MIN_WEIGHT
    # The last row is the mean of the whole data set.
    etas = jax.vmap(compute_eta)(jnp.concatenate([sums, pooled_sums]))
    if family.guess is None:
        thetas, is_found = jax.vmap(solve_theta)(etas[:-1], is_active)
    else:
        # An exact guess makes the solve unnecessary. If the guess is exact for the whole data set,
        # it is a closed-form inverse. An invalid guess then shows that no θ exists, which avoids a
        # long search for one.
        guesses, is_exact = jax.vmap(lambda eta: _evaluate_guess(family, eta, scale))(etas)
        is_valid = jax.vmap(is_valid_guess)(guesses, etas)
        is_solve_needed = is_active & (~is_exact & (is_valid | ~is_exact[-1]))[:-1]
        guesses, is_exact = guesses[:-1], is_exact[:-1]
        thetas, is_found = lax.cond(
            reduce_any_across_vmap(is_solve_needed),
            lambda: jax.vmap(solve_theta)(etas[:-1], is_solve_needed),
            lambda: (guesses, is_exact),
        )
        thetas = jnp.where(is_solve_needed[:, None], thetas, guesses)
        is_found = jnp.where(is_solve_needed, is_found, is_exact)
    is_retained = is_found & (is_active & jax.vmap(is_well_conditioned)(thetas, etas[:-1]))
    return jnp.where(is_retained[:, None], thetas, family.reference[None]), is_retained


def _compute_fisher_length(sums_change: Array, parameters_change: Array) -> Array:
    """Computes the Fisher length of a change that is given in both coordinate systems."""
    # An entry that gains or loses a mask changes by an infinity surrogate, and is left out.
    surrogate = domain.get_infinity_surrogate(sums_change.dtype)
    is_finite = jnp.abs(parameters_change) < surrogate / 2
    return jnp.sqrt(jnp.abs(jnp.where(is_finite, sums_change * parameters_change, 0).sum()))


class EMIteration(NamedTuple):
    """The result of an M-step and the E-step after it.

    Attributes:
        parameters: The natural parameters from the M-step, shape ``(k, 1 + d)``.
        is_retained: False for each component that has been dropped, shape ``(k,)``.
        log_likelihood: The mean log-likelihood at ``parameters``, without log h.
        sums: The sums from the E-step, shape ``(k, 1 + d)``.
    """

    parameters: Array
    is_retained: Array
    log_likelihood: Array
    sums: Array


class _SquaremCycle(NamedTuple):
    """The three EM iterations of one solver step, and the extrapolation before the last."""

    latest: EMIteration
    first: EMIteration
    second: EMIteration
    step_size: Array


class _SquaremState(NamedTuple):
    """The ``aux`` field of the quadratic model.

    Attributes:
        iteration: The EM iteration from the current sums.
        next_sums: The sums at which the next solver step starts.
        max_step_size: The limit on the next extrapolation.
        decay_time: The largest accepted step size, which estimates the number of EM iterations in
            which an error decays.
    """

    iteration: EMIteration
    next_sums: Array
    max_step_size: Array
    decay_time: Array


@dataclasses.dataclass(frozen=True)
class EMProblem(Problem[_SquaremState]):
    """Maximizes a mixture's likelihood over u, the flattened sums.

    A component that collapses is dropped, and its sums become 0.

    Attributes:
        family: The family of the components.
        statistics: One row (1, t(x)) for each observation, shape ``(n, 1 + d)``.
        probabilities: The observations' normalized weights, shape ``(n,)``.
        start: The initial sums, flattened.
        call: The call context.
    """

    family: Family
    statistics: Array
    probabilities: Array
    start: Array
    call: CallContext

    def build_default_solver(self) -> optax.GradientTransformationExtraArgs:
        # `apply_step` ignores the solver's step, so no line search is needed.
        return scale_by_newton()

    def _unflatten_sums(self, u: Array) -> Array:
        return u.reshape(-1, self.statistics.shape[1])

    def _run_iteration(self, sums: Array, is_running: Array) -> EMIteration:
        """Runs an M-step from ``sums``, and then an E-step."""
        thetas, is_retained = _run_m_step(self.family, sums, is_running, self.call)
        weights = jnp.where(is_retained, sums[:, 0], 0)
        log_weights = jnp.log(weights / weights.sum())
        parameters = build_mixture_parameters(self.family, log_weights, thetas, is_retained)
        log_likelihood, new_sums = run_e_step(self.statistics, self.probabilities, parameters)
        new_sums = jnp.where(is_retained[:, None], new_sums, 0)
        return EMIteration(parameters, is_retained, log_likelihood, new_sums)

    def _run_cycle(self, sums: Array, state: _SquaremState, is_running: Array) -> _SquaremCycle:
        """Runs the three iterations from ``sums``, in a loop so that one copy is compiled."""

        def run_phase(phase: Array, cycle: _SquaremCycle) -> _SquaremCycle:
            first, second = cycle.first, cycle.second
            # The extrapolation is used only in the last phase, once both iterations are known.
            velocity = first.sums - sums
            acceleration = second.sums - 2 * first.sums + sums
            parameters_change = second.parameters - first.parameters
            velocity_length = _compute_fisher_length(velocity, parameters_change)
            acceleration_length = _compute_fisher_length(acceleration, parameters_change)
            step_size = (velocity_length / acceleration_length) ** 2
            step_size = jnp.clip(jnp.nan_to_num(step_size, nan=1), 1, state.max_step_size)
            extrapolated = sums + 2 * step_size * velocity + step_size**2 * acceleration
            extrapolated = jnp.where(step_size > 1, extrapolated, second.sums)

            input_sums = lax.select_n(phase, sums, first.sums, extrapolated)
            latest = self._run_iteration(input_sums, is_running)
            return _SquaremCycle(
                latest=latest,
                first=optax.tree.where(phase == 0, latest, first),
                second=optax.tree.where(phase == 1, latest, second),
                step_size=step_size,
            )

        # The loop overwrites every field, so these values supply only the shapes.
        initial = _SquaremCycle(state.iteration, state.iteration, state.iteration, state.decay_time)
        return lax.fori_loop(jnp.int32(0), jnp.int32(3), run_phase, initial)

    def create_initial_model(self) -> QuadraticModel[_SquaremState]:
        sums = self._unflatten_sums(self.start)
        one = jnp.ones((), self.start.dtype)
        placeholder = EMIteration(
            parameters=sums, is_retained=sums[:, 0] > 0, log_likelihood=one, sums=sums
        )
        state = _SquaremState(placeholder, next_sums=sums, max_step_size=one, decay_time=one)
        return QuadraticModel.create_initial(self.start, state)

    def compute_quadratic_model(
        self, u: Array, previous: QuadraticModel[_SquaremState], is_running: Array
    ) -> QuadraticModel[_SquaremState]:
        sums = self._unflatten_sums(u)
        state = previous.aux
        third, first, second, step_size = self._run_cycle(sums, state, is_running)

        # The extrapolation is accepted if it drops no component and does not lower the likelihood.
        magnitude = 1 + jnp.abs(sums * first.parameters).sum()
        rounding_error = _ROUNDING_FACTOR * np.finfo(u.dtype).eps * magnitude
        is_accepted = (third.is_retained == first.is_retained).all()
        is_accepted &= third.log_likelihood >= second.log_likelihood - rounding_error
        growth = jnp.where(step_size == state.max_step_size, _STEP_SIZE_GROWTH, 1)
        max_step_size = jnp.where(
            is_accepted, growth * state.max_step_size, jnp.maximum(step_size / _STEP_SIZE_GROWTH, 1)
        )
        decay_time = jnp.where(
            is_accepted, jnp.maximum(state.decay_time, step_size), state.decay_time
        )

        # EM converges linearly, so the distance to the optimum is about the length of one iteration
        # times the decay time. An iteration that drops a component has not converged.
        length = _compute_fisher_length(first.sums - sums, second.parameters - first.parameters)
        distance = jnp.where(length < rounding_error / 10, 0, length * decay_time)
        distance = jnp.where((second.is_retained == first.is_retained).all(), distance, 1)

        next_sums = jnp.where(is_accepted, third.sums, second.sums)
        state = _SquaremState(first, next_sums, max_step_size, decay_time)
        # EM has no gradient or Newton step, so every vector of the model is 0.
        zeros = jnp.zeros_like(u)
        model = QuadraticModel(
            value=-first.log_likelihood,
            grad=zeros,
            step=zeros,
            decrement=distance,
            length_scale=zeros,
            grad_noise=zeros,
            aux=state,
        )
        return optax.tree.where(is_running, model, previous)

    def evaluate_objective(self, u: Array, model: QuadraticModel[_SquaremState]) -> Array:
        return model.value

    def apply_step(self, u: Array, step: Array, model: QuadraticModel[_SquaremState]) -> Array:
        return model.aux.next_sums.ravel()

    def check_convergence(
        self,
        u: Array,
        model: QuadraticModel[_SquaremState],
        previous: QuadraticModel[_SquaremState],
        tolerance: float,
    ) -> tuple[Array, Array]:
        return model.decrement <= tolerance, model.decrement <= tolerance

    def get_status(self, termination: TerminationState[_SquaremState]) -> Array:
        is_retained = termination.model.aux.iteration.is_retained
        cases = [
            (~is_retained.any(), Status.NO_SOLUTION),
            (~termination.converged, Status.NOT_CONVERGED),
            (~is_retained.all(), Status.BOUNDARY),
        ]
        return select_status(cases, Status.SUCCESS)
