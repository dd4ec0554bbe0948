"""The solve loop that every ``Problem`` shares.

Any optax optimizer can take the steps. The termination tests always use the Newton step.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.status import Status
from infogeo_jax.numerics.reductions import is_true_elementwise
from infogeo_jax.solvers.line_search import scale_into_domain
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.problem import Problem, QuadraticModel, TerminationState

# Most solves finish in fewer steps, and so never run the test for unboundedness.
_MIN_STEPS_FOR_UNBOUNDED_TEST = 4


class LoopResult[Aux](NamedTuple):
    """The result of ``minimize_problem``.

    Attributes:
        u: The last iterate, plus a final Newton step if ``status`` is ``SUCCESS``.
        status: The ``Status``, as int32.
        num_steps: The number of steps, not counting that final one.
        model: The quadratic model before that final step.
    """

    u: Array
    status: Array
    num_steps: Array
    model: QuadraticModel[Aux]


class _LoopState[Aux](NamedTuple):
    # Its `model` is one step behind its `u` until the batch element is done.
    termination: TerminationState[Aux]
    solver_state: optax.OptState
    num_steps: Array
    is_done: Array


def _is_step_negligible(u: Array, next_u: Array, length_scale: Array) -> Array:
    """Returns whether ``next_u`` equals ``u`` to rounding error, at its ``length_scale``."""
    eps = np.finfo(u.dtype).eps

    def is_entry_unchanged(next_u: Array, u: Array, length_scale: Array) -> Array:
        return jnp.abs(next_u - u) <= eps * (jnp.abs(u) + length_scale)

    return is_true_elementwise(is_entry_unchanged, next_u, u, length_scale)


def minimize_problem[Aux](
    problem: Problem[Aux], is_active: Array, call: CallContext, solver_options: SolverOptions
) -> LoopResult[Aux]:
    """Runs the solver on one batch element.

    Under ``vmap``, the loop runs until every batch element is done.

    Args:
        problem: The problem to solve.
        is_active: Whether to solve for this batch element. If not, u stays at ``problem.start``
            and the caller must override the status.
        call: The context of the public call, which sets the default tolerance.
        solver_options: The optimizer, the tolerance and the step limit.
    """
    start = problem.start
    is_default_solver = solver_options.solver is None
    if is_default_solver:
        solver = problem.build_default_solver()
    else:
        solver = optax.chain(solver_options.solver, scale_into_domain())
    tolerance = solver_options.get_tolerance(call, start.dtype)

    def take_step(state: _LoopState[Aux]) -> _LoopState[Aux]:
        previous = state.termination
        u = previous.u
        is_running = ~state.is_done
        model = problem.compute_quadratic_model(u, previous.model, is_running)
        converged, is_acceptable = problem.check_convergence(u, model, previous.model, tolerance)
        may_be_unbounded = (
            is_running & ~converged & (state.num_steps >= _MIN_STEPS_FOR_UNBOUNDED_TEST)
        )
        is_unbounded = may_be_unbounded & lax.cond(
            reduce_any_across_vmap(may_be_unbounded),
            lambda: problem.is_unbounded(u, model),
            lambda: jnp.asarray(False),
        )
        is_within_limit = state.num_steps < solver_options.step_limit
        is_stepping = is_running & ~converged & ~is_unbounded & is_within_limit
        is_stepping &= jnp.isfinite(model.decrement)

        # A zero gradient keeps finished batch elements from prolonging a line search.
        grad = jnp.where(is_stepping, model.grad, 0)
        extra_args = {
            "value": model.value,
            "grad": grad,
            "value_fn": lambda u: problem.evaluate_objective(u, model),
        }
        if is_default_solver:
            extra_args["newton_step"] = jnp.where(is_stepping, model.step, 0)
            extra_args["grad_noise"] = model.grad_noise
        step, solver_state = solver.update(grad, state.solver_state, u, **extra_args)
        next_u = problem.apply_step(u, step, model)
        if is_default_solver:
            # This solver is stateless, so it would repeat a negligible step until the limit.
            is_stepping &= ~_is_step_negligible(u, next_u, model.length_scale)
        termination = TerminationState(
            u=jnp.where(is_stepping, next_u, u),
            model=model,
            last_step=jnp.where(is_stepping, step, previous.last_step),
            converged=jnp.where(is_running, converged | is_acceptable, previous.converged),
            is_unbounded=previous.is_unbounded | is_unbounded,
        )
        return _LoopState(
            termination=termination,
            solver_state=solver_state,
            num_steps=state.num_steps + is_stepping,
            is_done=~is_stepping,
        )

    def should_continue(state: _LoopState[Aux]) -> Array:
        return reduce_any_across_vmap(~state.is_done)

    false = jnp.asarray(False)
    initial_state = _LoopState(
        termination=TerminationState(
            u=start,
            model=problem.create_initial_model(),
            last_step=jnp.zeros_like(start),
            converged=false,
            is_unbounded=false,
        ),
        solver_state=solver.init(start),
        num_steps=jnp.int32(0),
        is_done=~is_active,
    )
    final = lax.while_loop(should_continue, take_step, initial_state)
    u, model = final.termination.u, final.termination.model
    status = problem.get_status(final.termination)
    # The last Newton step is already computed, and taking it squares the error.
    refined_u = problem.apply_step(u, model.step, model)
    u = jnp.where(is_active & (status == Status.SUCCESS), refined_u, u)
    return LoopResult(u, status, final.num_steps, model)
