"""The entropy of one member, ψ(θ) − θ·η − E[log h], without cancellation.

The first two terms are the intercept of ψ, which ``compiler/intercepts.py`` computes. They may
cancel against E[log h] too. So a family that is built from others takes its entropy from theirs,
and one whose E[log h] needs quadrature integrates its log density instead.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from infogeo_jax._jax.closures import ConvertedClosure, convert_closure
from infogeo_jax._jax.custom_derivatives import custom_jvp, instantiate_tangents
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.extended_precision import ARITHMETIC_RULES, evaluate_extended
from infogeo_jax.compiler.intercepts import compute_tangent_plane
from infogeo_jax.core import expectations
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.numerics.reductions import dot

# Set on an `expected_log_base_measure` by `attach_entropy_rule`.
_ENTROPY_RULE_ATTRIBUTE = "entropy_rule"


def attach_entropy_rule[F: Callable[..., Array]](rule: Callable[..., Array]) -> Callable[[F], F]:
    """Returns a decorator for the ``expected_log_base_measure`` of a family built from others.

    While the hook is ``Partial(function, *args)``, the entropy is ``rule(*args, theta)``.
    """

    def decorate_hook(function: F) -> F:
        vars(function)[_ENTROPY_RULE_ATTRIBUTE] = rule
        return function

    return decorate_hook


def compute_negative_dual(psi: ConvertedClosure, theta: Array) -> Array:
    """Computes ψ(θ) − θ·η, which is −φ(η), for the traced ψ of a family."""

    def split_intercept(theta: Array) -> tuple[Array | None, Array | None]:
        plane = compute_tangent_plane(psi, theta)
        return plane.intercept, plane.large_intercept

    split = convert_closure(split_intercept, theta)
    intercept, large_intercept = split(theta)
    total = jnp.zeros((), theta.dtype) if intercept is None else intercept
    if large_intercept is None:
        return total
    return total + _evaluate_large_intercept(convert_closure(lambda x: split(x)[1], theta), theta)


@custom_jvp
def _evaluate_large_intercept(function: ConvertedClosure, theta: Array) -> Array:
    """Computes ``function(theta)``, whose terms cancel, as do those of its gradient."""
    if theta.dtype != np.float64:
        return function(theta)
    return evaluate_extended(function, theta, rules=ARITHMETIC_RULES).high


def _large_intercept_jvp(
    primals: tuple[ConvertedClosure, Array], tangents: tuple[PyTree, Array | SymbolicZero]
) -> tuple[Array, Array]:
    (function, theta), (function_dot, theta_dot) = primals, tangents
    tangent = jnp.zeros((), theta.dtype)
    if (function_dot := instantiate_tangents(function_dot)) is not None:
        tangent += jax.jvp(lambda function: function(theta), (function,), (function_dot,))[1]
    if not isinstance(theta_dot, SymbolicZero):
        # For a cotangent of 1 the terms are small integers, so they cancel exactly.
        tangent += dot(jax.grad(function)(theta), theta_dot)
    return _evaluate_large_intercept(function, theta), tangent


_evaluate_large_intercept.defjvp(_large_intercept_jvp, symbolic_zeros=True)


def compute_member_entropy(family: FamilyDefinition, theta: Array) -> Array:
    """Computes the entropy of the member ``theta`` of a family whose ψ has been traced."""
    hook = family.expected_log_base_measure
    if isinstance(hook, Partial) and (rule := getattr(hook.func, _ENTROPY_RULE_ATTRIBUTE, None)):
        return rule(*hook.args, theta)
    if expectations.needs_base_measure_quadrature(family, theta.dtype):
        return 0 - expectations.compute_expected_log_density(family, theta)
    recentering = family.get_recentering_at(theta)
    theta = recentering.forward(theta)
    base_term = expectations.compute_expected_log_base_measure(family, theta)
    return compute_negative_dual(family.log_partition, theta) - base_term - recentering.log_jacobian


def compute_part_entropy(family: FamilyDefinition, theta: Array) -> Array:
    """Computes the entropy of a member of a family from which another one is built."""
    return compute_member_entropy(family.trace_log_partition(), theta)
