"""The interface between the solve loop and a problem."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from infogeo_jax.solvers.newton import newton


class QuadraticModel[Aux](NamedTuple):
    """The local model of a problem at one iterate of shape ``(k,)``.

    Attributes:
        value: The objective, a scalar.
        grad: Its gradient, shape ``(k,)``.
        step: The Newton step, shape ``(k,)``.
        decrement: The Newton decrement, which is the step's length in the Fisher metric. The loop
            stops if it is not finite.
        length_scale: How far each coordinate can move before the distribution changes
            substantially, shape ``(k,)``.
        grad_noise: The rounding error of ``grad``, shape ``(k,)``.
        aux: A pytree of the problem's own state, carried from one iterate to the next.
    """

    value: Array
    grad: Array
    step: Array
    decrement: Array
    length_scale: Array
    grad_noise: Array
    aux: Aux

    @classmethod
    def create_initial(cls, u: Array, aux: Aux) -> "QuadraticModel[Aux]":
        """Creates a placeholder for iterates like ``u``, with an infinite ``decrement``."""
        zero = jnp.zeros((), u.dtype)
        zeros = jnp.zeros_like(u)
        return cls(
            value=zero,
            grad=zeros,
            step=zeros,
            decrement=zero + jnp.inf,
            length_scale=zeros,
            grad_noise=zeros,
            aux=aux,
        )


class TerminationState[Aux](NamedTuple):
    """Where and why the solve loop stopped.

    Attributes:
        u: The last iterate.
        model: The quadratic model at ``u``.
        last_step: The step that led to ``u``, or 0 if none was taken.
        converged: Whether either result of ``Problem.check_convergence`` was true at ``u``.
        is_unbounded: Whether ``Problem.is_unbounded`` was true.
    """

    u: Array
    model: QuadraticModel[Aux]
    last_step: Array
    converged: Array
    is_unbounded: Array


class Problem[Aux](abc.ABC):
    """A function of one vector u, to be minimized from ``start``.

    ``Aux`` is the type of the state that the problem stores in ``QuadraticModel.aux``.
    """

    start: Array

    def build_default_solver(self) -> optax.GradientTransformationExtraArgs:
        """Builds the optimizer that is used unless the user supplies one."""
        return newton()

    @abc.abstractmethod
    def create_initial_model(self) -> QuadraticModel[Aux]:
        """Creates the ``previous`` argument of the first ``compute_quadratic_model`` call."""

    @abc.abstractmethod
    def compute_quadratic_model(
        self, u: Array, previous: QuadraticModel[Aux], is_running: Array
    ) -> QuadraticModel[Aux]:
        """Computes the model at ``u``.

        Args:
            u: The current iterate.
            previous: The model at the previous iterate.
            is_running: False for a finished batch element, whose ``u`` is that of ``previous``.
        """

    @abc.abstractmethod
    def evaluate_objective(self, u: Array, model: QuadraticModel[Aux]) -> Array:
        """Evaluates the objective within one step of ``model``. It is inf outside the domain."""

    @abc.abstractmethod
    def check_convergence(
        self, u: Array, model: QuadraticModel[Aux], previous: QuadraticModel[Aux], tolerance: float
    ) -> tuple[Array, Array]:
        """Returns whether to stop at ``u``, and whether ``u`` is acceptable if no step follows."""

    @abc.abstractmethod
    def get_status(self, termination: TerminationState[Aux]) -> Array:
        """Returns the ``Status`` of the finished solve, as int32."""

    def is_unbounded(self, u: Array, model: QuadraticModel[Aux]) -> Array:
        """Returns whether ``model`` shows that the objective has no minimum."""
        return jnp.asarray(False)

    def apply_step(self, u: Array, step: Array, model: QuadraticModel[Aux]) -> Array:
        """Returns the next iterate, given the optimizer's ``step``."""
        return u + step
