"""The choice of solver, its tolerance and its step limit."""

import numbers
from typing import NamedTuple, Self

import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from infogeo_jax.core.context import CallContext
from infogeo_jax.core.validation import validate_integer

# In an exponential tail, Newton's method advances one nat per step, and float64 underflows at 745.
_MAX_NEWTON_STEPS = 1_000
# Other optimizers converge linearly at best, so they get more steps.
_MAX_CUSTOM_SOLVER_STEPS = 10_000


class SolverOptions(NamedTuple):
    """The user's settings for a solve. None selects the default.

    Attributes:
        solver: The optax optimizer that takes the steps.
        tolerance: The Fisher length of the Newton step at which to stop.
        max_steps: The step limit. It is an array where several solves share one limit.
    """

    solver: optax.GradientTransformation | None = None
    tolerance: float | None = None
    max_steps: int | Array | None = None

    @classmethod
    def from_arguments(
        cls,
        solver: optax.GradientTransformation | None,
        tolerance: float | None,
        max_steps: int | None,
    ) -> Self:
        """Validates the arguments of a public function.

        Raises:
            TypeError: If ``solver`` is not an optax transformation.
            ValueError: If ``tolerance`` is not a nonnegative Python number, or ``max_steps`` is not
                a nonnegative integer.
        """
        if solver is not None and not isinstance(solver, optax.GradientTransformation):
            raise TypeError(
                f"`solver` must be an optax optimizer, like `optax.adam(0.1)`, but is {solver!r}."
            )
        if tolerance is not None:
            if not (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0):
                raise ValueError(
                    f"`tolerance` must be a Python number of at least 0, but is {tolerance!r}."
                )
            tolerance = float(tolerance)
        if max_steps is not None:
            max_steps = validate_integer(max_steps, "max_steps", minimum=0)
        return cls(solver, tolerance, max_steps)

    @property
    def step_limit(self) -> int | Array:
        """``max_steps``, or its default for the chosen solver."""
        if self.max_steps is not None:
            return self.max_steps
        return _MAX_NEWTON_STEPS if self.solver is None else _MAX_CUSTOM_SOLVER_STEPS

    def get_tolerance(self, call: CallContext, dtype: DTypeLike) -> float:
        """Returns ``tolerance``, or its default for a solve whose iterates have ``dtype``.

        A final Newton step squares the error, so the default is about the square root of the
        required accuracy.
        """
        if self.tolerance is not None:
            return self.tolerance
        if dtype != np.float64:
            return 1e-3
        return 1e-7 if self.solver is None and call.dtype == np.float64 else 1e-5


DEFAULT_SOLVER_OPTIONS = SolverOptions()
