"""The termination status of a solve."""

import enum
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

# A condition, and the status that applies where it holds.
type StatusCase = tuple[Array | bool, Array | int]


class Status(enum.IntEnum):
    """The termination status of one batch element of a solve.

    A result such as ``Solution`` holds these codes in an int32 array ``status``. Its ``converged``
    is true for ``SUCCESS`` and ``BOUNDARY``.

    Attributes:
        SUCCESS: 0. The optimum was found.
        BOUNDARY: 1. The optimum gives some outcomes probability 0. θ is that limit, or within
            tolerance of it in η. Some of a regression's coefficients are infinite.
        INVALID_INPUT: 2. The input holds a NaN, a θ outside the domain, an observation outside the
            support, invalid weights, or an initial guess at which the objective is not finite.
        NO_SOLUTION: 3. The problem is infeasible or unbounded, or is optimal only on a finite
            boundary of the domain.
        NOT_CONVERGED: 4. The solver reached its step limit or stalled, or an integral did not
            converge.

    Examples:
        >>> status = jnp.array([0, 3])
        >>> [ig.Status(code).name for code in status.tolist()]
        ['SUCCESS', 'NO_SOLUTION']
    """

    SUCCESS = 0
    BOUNDARY = 1
    INVALID_INPUT = 2
    NO_SOLUTION = 3
    NOT_CONVERGED = 4

    @property
    def message(self) -> str:
        """A description of the status, with its likely causes and what to try next."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.SUCCESS: "the optimum was found",
    Status.BOUNDARY: "the optimum gives some outcomes probability 0",
    Status.INVALID_INPUT: (
        "the input holds a NaN, a theta outside the domain, an observation outside the support, "
        "weights that are negative or all 0, or a `start` at which the objective is not finite"
    ),
    Status.NO_SOLUTION: (
        "no member of the family is optimal: the constraints or moments are infeasible, or the "
        "data are degenerate (all equal, collinear or separated), or the divergence is infinite "
        "for every member. For scalar observations, data of shape (n, 1) is n data sets of one "
        "point"
    ),
    Status.NOT_CONVERGED: (
        "the solver reached its step limit or stalled: increase `max_steps`, pass a `start` closer "
        "to the solution, or use the default solver. After 0 steps, a density's mass or moments "
        "may be infinite, or its `Interval` may need a larger `tolerance`"
    ),
}


def select_status(cases: Sequence[StatusCase], default: Array | int) -> Array:
    """Returns the status of the first case whose condition holds, or else ``default``, as int32."""
    status = jnp.asarray(default, jnp.int32)
    for condition, case_status in reversed(cases):
        status = jnp.where(condition, jnp.asarray(case_status, jnp.int32), status)
    return status


def has_converged(status: Array) -> Array:
    """Returns whether ``status`` is ``SUCCESS`` or ``BOUNDARY``."""
    return status <= Status.BOUNDARY
