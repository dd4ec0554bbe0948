"""Numerical checks for the defects in a user's family that raise no error."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.types import AnyArray
from infogeo_jax.core import domain, observations
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.expectations import get_required_support
from infogeo_jax.core.family import Family
from infogeo_jax.core.normalization import compute_log_normalizer
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.core.supports import Counts, Interval, Support
from infogeo_jax.core.validation import check_family
from infogeo_jax.geometry.coordinates import to_mean
from infogeo_jax.geometry.sampling import sample
from infogeo_jax.learning.checking import Report
from infogeo_jax.numerics.derivatives import (
    apply_hessian,
    compute_hessian,
    compute_value_and_gradient,
)

# These two keep the number of probed points independent of the dimension.
_RANDOM_RAY_COUNT = 12
_MAX_AXIS_RAY_COUNT = 12
# The distances along each ray, in units of the reference. The integers can make an entry of θ
# exactly 0, where a pole is most likely, and the others sample both sides of it.
_RAY_STEPS = np.array([0, 0.07, 0.3, 0.6, 0.93, 1, 1.07, 1.3, 1.7, 2, 2.3, 3.4, 5.7, 11.3])
# The indices in `_RAY_STEPS` at which ψ is compared with an integral, which costs far more than ψ.
_INTEGRATED_STEP_INDICES = [1, 3, 6, 8]
# Above this dimension the Hessian is too expensive, and only the curvature along the ray is tested.
_MAX_DENSE_HESSIAN_DIM = 64
# Added to the Hessian's diagonal, relative to its largest entry, so that scaling never divides by 0
# in a family that is not minimal.
_DIAGONAL_FLOOR = 1e-10
# The relative discrepancy that counts as a defect. It is far above float64 rounding and quadrature
# error.
_TOLERANCE = 1e-5
# An integral that does not converge even to this relative error counts as divergent.
_DIVERGENCE_TOLERANCE = 0.1
# Integrals may fail at this fraction of the points, which can lie near the boundary of the domain.
_MAX_DIVERGENT_FRACTION = 0.1
# Gives a standard error of 0.7% of a statistic's standard deviation.
_SAMPLE_COUNT = 20_000
# The allowed error of a sample mean in standard errors, which makes false positives negligible.
_MAX_STANDARD_ERRORS = 6
# Below 1, because a valid sample can round onto the boundary of the support.
_MIN_IN_SUPPORT_FRACTION = 0.99
# The number of points at which `from_params` must invert `to_params`, all shown in the message.
_ROUND_TRIP_POINT_COUNT = 4
# The common supports of scalar observations, which are tried if the family declares none.
_CANDIDATE_SUPPORTS = (
    Interval(),
    Interval(0.0),
    Interval(0.0, 1.0),
    Interval(-math.pi, math.pi),
    Counts(),
)


class _RayProbe(NamedTuple):
    """ψ and its derivatives at a point on a ray. In a batch, each field has shape (rays, steps).

    Attributes:
        psi: ψ(θ), or NaN outside the domain.
        slope: The directional derivative η·ray.
        slope_magnitude: The sum of the magnitudes of the terms of ``slope``.
        has_nan_derivative: Whether a first or second derivative is NaN.
        min_curvature: The minimum eigenvalue of the Hessian scaled to a unit diagonal. Above
            ``_MAX_DENSE_HESSIAN_DIM``, it is the scaled curvature along the ray.
    """

    psi: AnyArray
    slope: AnyArray
    slope_magnitude: AnyArray
    has_nan_derivative: AnyArray
    min_curvature: AnyArray


class _IntegralComparison(NamedTuple):
    """ψ and its gradient, and the values that quadrature of the density gives for them."""

    psi: Array
    eta: Array
    integrated_psi: Array
    integrated_eta: Array


def check(family: Family) -> Report:
    """Tests a family for defects that raise no error, at points on rays from its reference.

    It detects a ψ that is not convex, is finite outside its domain, has NaN derivatives, or
    disagrees with the statistics and base measure. It also detects a sampler that disagrees with
    ψ, and a ``from_params`` that does not invert ``to_params``. A check runs only if the family
    has the functions that it needs. Passing is no proof, because only finitely many points are
    tested.

    Args:
        family: The family to test, in float64 whatever its ``compute_dtype``. If it has scalar
            observations and no ``support``, ψ must match the integral over one of the real line,
            (0, ∞), (0, 1), (−π, π) and the nonnegative integers.

    Returns:
        A ``Report`` with one message in ``problems`` for each defect. Its ``ok`` is true if there
        is none.

    Raises:
        TypeError: If ``family`` is not a ``Family``, or holds traced arrays. This function cannot
            run under ``jit``, ``grad`` or ``vmap``.

    Examples:
        >>> print(ig.check(ig.Family(lambda t: -jnp.log(jnp.abs(t[0])), [-1.0])).problems[0][:48])
        `log_partition` is finite outside its domain. On
    """
    check_family(family)
    if any(is_tracer(leaf) for leaf in jax.tree.leaves(family)):
        raise TypeError(
            "`check` needs concrete values, and cannot run under `jit`, `grad` or `vmap`."
        )
    family = family.replace(compute_dtype=np.float64)
    skipped = []
    with jax.enable_x64(True):
        rays = _build_rays(np.asarray(family.reference, float))
        points = family.reference + _RAY_STEPS[None, :, None] * rays[:, None]
        probe = jax.tree.map(np.asarray, _probe_log_partition(family, points, rays[:, None]))
        problems = list(_find_log_partition_problems(points, probe))

        # Only a point that finite values of ψ connect to the reference is certain to be in the
        # intended domain. The first of `thetas` is the reference.
        is_connected = np.logical_and.accumulate(np.isfinite(probe.psi), axis=1)
        candidates = points[:, _INTEGRATED_STEP_INDICES]
        connected_points = candidates[is_connected[:, _INTEGRATED_STEP_INDICES]]
        thetas = np.concatenate([points[0, :1], connected_points])
        if family.sufficient_statistics is not None:
            if family.support is not None or not family.event_shape:
                problems += _find_integral_problems(family, thetas)
            else:
                skipped.append("With no `support`, ψ was not compared with an integral.")
            if family.sampler is not None:
                problems += _find_sampler_problems(family, thetas[min(1, len(thetas) - 1)])
        if family.has_hook("from_params") and family.has_hook("to_params"):
            problems += _find_round_trip_problems(family, thetas[:_ROUND_TRIP_POINT_COUNT])
    return Report(problems, skipped)


def _format_array(values: AnyArray) -> str:
    return np.array2string(np.asarray(values), precision=6, separator=", ", threshold=8)


def _build_rays(reference: np.ndarray) -> np.ndarray:
    """Returns directions scaled by ``reference``, shape ``(rays, d)``.

    They are coordinate axes and random directions, each with both signs, and then the direction
    through the origin. The seed is fixed, so that reports are reproducible.
    """
    rng = np.random.default_rng(0)
    dim = reference.size
    scale = np.where(reference == 0, 1, np.abs(reference))
    axis_rays = rng.permutation(dim)[:_MAX_AXIS_RAY_COUNT, None] == np.arange(dim)
    random_rays = rng.normal(size=(_RANDOM_RAY_COUNT, dim)) / dim**0.5
    rays = np.concatenate([axis_rays, random_rays]) * scale
    return np.concatenate([rays, -rays, [-reference]])


@pointwise(theta="unchecked", ray="unchecked")
def _probe_log_partition(
    family: Family, theta: Array, ray: Array, *, call: CallContext
) -> _RayProbe:
    """Evaluates ψ and its derivatives. It declares ``call`` so that the result is not masked."""
    psi, eta = compute_value_and_gradient(family.log_partition, theta)
    second_derivatives = apply_hessian(family.log_partition, theta, ray)
    min_curvature = (ray @ second_derivatives) / (jnp.abs(ray) @ jnp.abs(second_derivatives))
    if family.dim <= _MAX_DENSE_HESSIAN_DIM:
        second_derivatives = hessian = compute_hessian(family.log_partition, theta)
        scale = jnp.abs(jnp.diagonal(hessian)) + _DIAGONAL_FLOOR * jnp.abs(hessian).max()
        min_curvature = jnp.linalg.eigvalsh(hessian / jnp.sqrt(jnp.outer(scale, scale)))[0]
    return _RayProbe(
        psi=jnp.where(domain.is_in_domain(family, theta), psi, np.nan),
        slope=eta @ ray,
        slope_magnitude=jnp.abs(eta) @ jnp.abs(ray),
        has_nan_derivative=jnp.isnan(eta).any() | jnp.isnan(second_derivatives).any(),
        min_curvature=min_curvature,
    )


def _find_log_partition_problems(points: AnyArray, probe: _RayProbe) -> Iterator[str]:
    """Yields the defects of ψ alone, from its ``probe`` at ``points`` of shape (rays, steps, d)."""
    is_finite = np.isfinite(np.asarray(probe.psi))
    is_connected = np.logical_and.accumulate(is_finite, axis=1)
    is_nonconvex = is_finite & (probe.min_curvature < -_TOLERANCE)
    has_nan_derivative = is_finite & probe.has_nan_derivative

    # If the curvature is positive at two consecutive steps, the slope can only have decreased
    # between them across a pole.
    slope_magnitude = probe.slope_magnitude[:, 1:] + probe.slope_magnitude[:, :-1]
    has_slope_decreased = (np.diff(probe.slope) < -_TOLERANCE * slope_magnitude) & is_finite[:, 1:]
    has_pole = has_slope_decreased & ~is_nonconvex[:, 1:] & ~is_nonconvex[:, :-1]
    is_past_pole = np.pad(has_pole, ((0, 0), (1, 0)))
    is_outside_domain = (is_finite & ~is_connected) | is_past_pole

    def format_nearest_point(mask: np.ndarray) -> str:
        """Formats the point in ``mask`` that is the fewest steps from the reference."""
        return _format_array(points.swapaxes(0, 1)[mask.T][0])

    if is_outside_domain.any():
        yield (
            "`log_partition` is finite outside its domain. On the segment from the reference to "
            f"theta = {format_nearest_point(is_outside_domain)} it has a pole or a nonfinite "
            "value, which a convex function cannot. Make it NaN there: use no `abs` inside a "
            "log, and `ig.special.logdet` for the logarithm of a determinant."
        )
    if is_nonconvex.any():
        yield (
            f"`log_partition` is not convex: at theta = {format_nearest_point(is_nonconvex)} its "
            "Fisher matrix has a negative eigenvalue. Check its signs, or make it NaN if that "
            "point is outside its domain."
        )
    if has_nan_derivative.any():
        yield (
            f"`log_partition` is finite at theta = {format_nearest_point(has_nan_derivative)}, but "
            "its derivatives are NaN. A norm or a root at 0 causes this, as does a `where` with "
            "NaN in its unselected branch."
        )


@pointwise(theta="point")
def _compare_with_integral(family: Family, theta: Array) -> _IntegralComparison:
    """Computes ψ and η from ``log_partition``, and again by quadrature on the family's support."""
    support = get_required_support(family, "`check`")
    statistics = Partial(observations.evaluate_statistics, family)

    def evaluate_masked_log_base_measure(x: Array) -> Array:
        in_support = observations.evaluate_observation(family, x).is_in_support
        return jnp.where(in_support, observations.evaluate_log_base_measure(family, x), -np.inf)

    def integrate_density(theta: Array) -> Array:
        return compute_log_normalizer(statistics, evaluate_masked_log_base_measure, support, theta)

    psi, eta = compute_value_and_gradient(family.log_partition, theta)
    integrated_psi, integrated_eta = jax.value_and_grad(integrate_density)(theta)
    return _IntegralComparison(psi, eta, integrated_psi, integrated_eta)


def _find_support_mismatch(
    family: Family, support: Support, thetas: np.ndarray
) -> tuple[float, str] | None:
    """Compares ψ and η at ``thetas``, of shape ``(n, d)``, with integrals over ``support``.

    Returns:
        None if they agree, or else the median relative error and a message.
    """
    comparison = _compare_with_integral(family.replace(support=support), thetas)
    psi, eta, integrated_psi, integrated_eta = map(np.asarray, comparison)
    psi_errors = np.abs(psi - integrated_psi) / (1 + np.abs(psi))
    eta_errors = np.abs(eta - integrated_eta).max(axis=1) / (1 + np.abs(eta).max(axis=1))
    errors = np.maximum(psi_errors, eta_errors)
    has_mismatch = (errors > _TOLERANCE).any()

    is_divergent = np.isnan(errors)
    if is_divergent.any() and isinstance(support, Interval):
        # Near the boundary of the domain, an integral may be finite and yet converge slowly.
        coarse_support = support.replace_unchecked(tolerance=_DIVERGENCE_TOLERANCE)
        coarse_comparison = _compare_with_integral(family.replace(support=coarse_support), thetas)
        is_divergent = np.isnan(coarse_comparison.integrated_psi)
    if not has_mismatch and not is_divergent[0] and is_divergent.mean() < _MAX_DIVERGENT_FRACTION:
        return None

    index = np.argmax(np.nan_to_num(errors)) if has_mismatch else np.argmax(is_divergent)
    psi_description = f"at theta = {_format_array(thetas[index])} it is {psi[index]:.6g}"
    if is_divergent[index]:
        message = (
            "`log_partition` is finite outside its domain, or disagrees with the statistics and "
            f"base measure: {psi_description}, but their integral over {support} does not converge."
        )
    else:
        message = (
            "`log_partition` disagrees with `sufficient_statistics` and `log_base_measure`: "
            f"{psi_description} and its gradient is {_format_array(eta[index])}, but over "
            f"{support} the log of their integral is {integrated_psi[index]:.6g} and the mean of "
            f"the statistics is {_format_array(integrated_eta[index])}."
        )
    return np.median(np.nan_to_num(errors, nan=np.inf)), message


def _find_integral_problems(family: Family, thetas: np.ndarray) -> Iterator[str]:
    """Yields a message if ψ is not the log of the density's integral.

    A family with no support passes if any of ``_CANDIDATE_SUPPORTS`` matches. Otherwise the
    message describes the closest match.
    """
    mismatches = []
    for support in _CANDIDATE_SUPPORTS if family.support is None else [family.support]:
        mismatch = _find_support_mismatch(family, support, thetas)
        if mismatch is None:
            return
        mismatches.append(mismatch)
    _, message = min(mismatches, key=lambda mismatch: mismatch[0])
    if family.support is None:
        message += " If that is not the support, set the family's `support`."
    yield message


@pointwise(x="observation")
def _evaluate_observations(
    family: Family, x: Array, *, call: CallContext
) -> observations.ObservationTerms:
    """Evaluates t and log h. It declares ``call`` so that the result is not masked."""
    return observations.evaluate_observation(family, x)


def _find_sampler_problems(family: Family, theta: np.ndarray) -> Iterator[str]:
    """Yields a message if samples at ``theta`` leave the support, or their mean t is not η."""
    samples = sample(jax.random.key(0), family, theta, _SAMPLE_COUNT)
    terms = _evaluate_observations(family, samples)
    t = np.asarray(terms.statistics)
    eta = np.asarray(to_mean(family, theta))
    sample_mean = t.mean(axis=0)
    # The second term covers outcomes that are too rare to appear among the samples.
    standard_error = t.std(axis=0) / _SAMPLE_COUNT**0.5 + np.abs(t).max() / _SAMPLE_COUNT
    if np.mean(terms.is_in_support) < _MIN_IN_SUPPORT_FRACTION:
        yield (
            "`sampler` returns observations outside the support, at theta = "
            f"{_format_array(theta)}."
        )
    elif (np.abs(sample_mean - eta) > _MAX_STANDARD_ERRORS * standard_error).any():
        yield (
            "`log_partition` disagrees with `sampler` and `sufficient_statistics`: at theta = "
            f"{_format_array(theta)} its gradient is {_format_array(eta)}, but the sample mean of "
            f"the statistics is {_format_array(sample_mean)}."
        )


def _find_round_trip_problems(family: Family, thetas: np.ndarray) -> Iterator[str]:
    """Yields a message unless ``from_params`` inverts ``to_params`` at ``thetas``."""
    recovered_thetas = family.from_params(**family.to_params(thetas))
    # Compare η, because θ is not unique in a family that is not minimal.
    eta, recovered_eta = to_mean(family, np.stack([thetas, recovered_thetas]))
    if not np.allclose(eta, recovered_eta, rtol=_TOLERANCE, atol=_TOLERANCE * np.abs(eta).max()):
        yield (
            f"`from_params` does not undo `to_params`: the round trip maps theta = "
            f"{_format_array(thetas)} to {_format_array(recovered_thetas)}."
        )
