"""Moment matching within an affine subspace whose basis a user gave."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.precision import save_residuals
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.solvers.affine import find_interior_point
from infogeo_jax.solvers.moment_matching import (
    MatchResult,
    MomentTarget,
    build_differentiable_result,
    project_target_derivative,
    run_solver,
)
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.preconditioning import PreconditionedSubspace


def convert_target(space: PreconditionedSubspace, means: MomentTarget) -> MomentTarget:
    """Converts ``means`` from the user's coordinates of ``space`` to the solver's."""
    means = project_target_derivative(means, space.null_space)
    centered = space.apply_map(means.recentering.forward)
    values, magnitudes = centered.convert_means(means.values)
    upper = None
    if means.upper is not None:
        upper, upper_magnitudes = centered.convert_means(means.upper)
        magnitudes = jnp.maximum(magnitudes, upper_magnitudes)
    return dataclasses.replace(means, values=values, upper=upper, canceled_magnitudes=magnitudes)


def match_affine(
    family: Family,
    space: PreconditionedSubspace,
    means: MomentTarget,
    call: CallContext,
    solver_options: SolverOptions,
    *,
    start: Array | None,
    is_offset_in_domain: bool = False,
) -> MatchResult:
    """Finds the member of ``space`` whose means along its basis match ``means``.

    Args:
        family: The exponential family.
        space: The subspace to search, before recentering.
        means: The result of ``convert_target``.
        call: The context of the public call.
        solver_options: The optimizer, the tolerance and the step limit.
        start: A θ whose projection onto the subspace is the initial guess, or None.
        is_offset_in_domain: Whether the subspace's offset is known to be in the domain, which
            avoids the search for an initial guess if ``start`` is None.

    Returns:
        The result, whose ``coordinates`` have the minimum norm among those that give the member.
    """
    centered, null_space = space.subspace.apply_map(means.recentering.forward), space.null_space
    initial_u = centered.origin
    if start is not None or not is_offset_in_domain:
        centered_start = None if start is None else means.recentering.forward(start)
        deviation = null_space.is_varying * null_space.deviation
        initial_u = find_interior_point(family, centered, centered_start, deviation)
    if means.upper is not None and start is not None:
        # A multiplier must be 0 if the bound that its sign selects is infinite.
        selected_bounds = jnp.where(initial_u < 0, means.upper, means.values)
        initial_u = jnp.where(jnp.isinf(selected_bounds), 0, initial_u)
        is_in_domain = domain.is_in_domain(family, centered.to_theta(initial_u))
        initial_u = jnp.where(is_in_domain, initial_u, 0)

    solver_result = save_residuals(
        run_solver(family, centered, means, initial_u, null_space, call, solver_options)
    )
    result = build_differentiable_result(
        family, centered, means, null_space, solver_result, space.transform
    )
    coordinates = space.to_coordinates(result.coordinates)
    theta = space.to_theta(result.coordinates, coordinates)

    return dataclasses.replace(
        result,
        theta=jnp.where(result.converged, theta, family.reference),
        coordinates=coordinates,
        last_iterate=jnp.where(result.converged, theta, space.subspace.to_theta(solver_result.u)),
        residual=space.restore_residual(result.residual),
    )
