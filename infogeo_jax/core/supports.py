"""Sets of observations, each of which finds a quadrature rule for integrals over itself."""

import math
import numbers
from collections.abc import Callable, Sized
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.arrays import as_array
from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.support_marker import mark_support_mask
from infogeo_jax._jax.types import AnyArray, ArrayFn, ArrayInput, BoolLike, PRNGKey, Shape
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.pytree_dataclass import PyTreeDataclass
from infogeo_jax.numerics.membership import contains_row, round_to_float32
from infogeo_jax.numerics.quadrature.adaptive import Integrand, QuadratureRule, find_adaptive_rule
from infogeo_jax.numerics.quadrature.meshes import CountMesh, IntervalMesh
from infogeo_jax.numerics.random import sample_index, sample_uniform

# Maps three equally spaced points of an interval to the center and the scale of the mass, either
# of which may be NaN.
type LocationHint = Callable[[Array], tuple[Array, Array]]

_MAX_ENUMERATED_ENTRIES = 2**27  # 1 GiB in float64.
# The minimum requested tolerance in machine epsilons, below which rounding error would dominate.
_MIN_TOLERANCE_IN_EPS = 100


def get_unknown_location(probes: Array) -> tuple[Array, Array]:
    """Returns NaNs: a location hint with no information, which still selects the smaller mesh."""
    return probes[0] * np.nan, probes[0] * np.nan


def check_enumeration(point_count: int, entries_per_point: int = 1) -> None:
    """Raises a ``ValueError`` if a table with one row for each point would be too large."""
    if point_count * entries_per_point > _MAX_ENUMERATED_ENTRIES:
        raise ValueError(
            f"{point_count:,} outcomes with {entries_per_point:,} entries each are too many to "
            f"enumerate: the limit is {_MAX_ENUMERATED_ENTRIES:,} entries in total. Pass a "
            "`log_partition` to `Family` instead."
        )


class RuleRequest(NamedTuple):
    """What a support needs in order to find a quadrature rule.

    Attributes:
        integrand: The log density, the magnitude of its terms and the features, at one point.
        dtype: The dtype of the nodes.
        tolerance: The relative error to reach, if ``dtype`` allows it.
        location_hint: Where the mass is expected. With None, the whole support is scanned.
        is_active: False to skip the refinement for this batch element.
        use_extra_panels: Whether to reserve panels for a user's statistics, which may not be
            smooth.
    """

    integrand: Integrand
    dtype: np.dtype
    tolerance: float
    location_hint: LocationHint | None
    is_active: BoolLike
    use_extra_panels: bool

    def refine_mesh(
        self, mesh: CountMesh | IntervalMesh, tolerance: float | None = None
    ) -> QuadratureRule:
        """Refines ``mesh`` to the support's own ``tolerance``, or else to the requested one."""
        min_tolerance = _MIN_TOLERANCE_IN_EPS * float(np.finfo(self.dtype).eps)
        tolerance = tolerance or max(self.tolerance, min_tolerance)
        return find_adaptive_rule(
            mesh, self.integrand, tolerance, self.is_active, self.use_extra_panels
        )


class Support(PyTreeDataclass):
    """The base class of supports.

    A subclass either lists its nodes in ``get_fixed_nodes``, or overrides ``find_rule`` and
    ``sample_point`` to adapt the nodes to the integrand.
    """

    def build_operands(self, event_shape: Shape) -> Self:
        """Returns a copy whose arrays are operands, for observations of shape ``event_shape``."""
        if event_shape:
            raise ValueError(
                f"`{type(self).__name__}` holds scalars, but the family's observations have "
                f"shape {event_shape}. Use `Finite` or `Quadrature`."
            )
        return self

    def find_rule(self, request: RuleRequest) -> QuadratureRule:
        """Returns nodes and weights for the requested integrand, without derivatives."""
        fixed_nodes = self.get_fixed_nodes(request.dtype)
        assert fixed_nodes is not None, "A support without fixed nodes must override `find_rule`."
        points, log_weights = lax.stop_gradient(fixed_nodes)
        log_densities, _, features = jax.vmap(request.integrand)(points)
        log_masses = jnp.where(log_weights == -np.inf, -np.inf, log_densities + log_weights)
        return QuadratureRule(
            points=points,
            log_weights=log_weights,
            log_density=log_densities,
            is_valid=(log_masses < np.inf).all() & (log_masses > -np.inf).any(),
            converged=jnp.ones(features.shape[1] + 1, bool),
        )

    def get_fixed_nodes(self, dtype: DTypeLike) -> tuple[Array, Array] | None:
        """Returns the points and their log weights, or None if they depend on the integrand."""
        return None

    def get_layout(self) -> tuple[int, Shape]:
        """Returns the number of stored points and the shape of one, for an unbatched support."""
        return 0, ()

    def contains_point(self, x: Array) -> Array:
        """Returns whether the observation ``x`` is in the support."""
        return jnp.asarray(True)

    def sample_point(
        self, key: PRNGKey, rule: QuadratureRule, probabilities: Array, log_density: ArrayFn
    ) -> Array:
        """Samples one observation.

        Args:
            key: A random key.
            rule: The result of ``find_rule`` for the distribution.
            probabilities: The probability of each node of ``rule``.
            log_density: The log density of the distribution, for points between the nodes.
        """
        points, _ = self.attach_node_derivatives(rule)
        uniform = sample_uniform(key, probabilities.dtype)
        return points[sample_index(uniform, lax.stop_gradient(probabilities))]

    def attach_node_derivatives(self, rule: QuadratureRule) -> tuple[Array, Array]:
        """Returns the rule's points and log weights, differentiable in the support's arrays."""
        return self.get_fixed_nodes(rule.points.dtype) or (rule.points, rule.log_weights)


def _convert_wide_integers(array: AnyArray) -> AnyArray:
    """Converts NumPy integers beyond int32 to float64. With x64 disabled, JAX would wrap them."""
    is_wide = isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize == 8
    return (
        array.astype(np.float64) if is_wide and (array != array.astype(np.int32)).any() else array
    )


def _validate_points(points: ArrayInput) -> AnyArray:
    """Converts the ``points`` of a ``Finite`` or a ``Quadrature`` to a nonempty array."""
    # Check the length first, because converting a lazy sequence such as `range` allocates it.
    if isinstance(points, Sized) and not hasattr(points, "shape"):
        check_enumeration(len(points))
    array = _convert_wide_integers(as_array(points, "points"))
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"A support needs at least one point, but has shape {array.shape}.")
    return array


def _build_points_operand(points: ArrayInput, event_shape: Shape) -> Operand:
    return Operand(points, "points", ("nodes", *event_shape))


class Quadrature(Support):
    """A support given by your own quadrature rule: ∫ f = Σ exp(log_weightsᵢ) f(pointsᵢ).

    The error of the rule is not estimated. Samples from it are its nodes. Nodes do not determine
    the region that they integrate over, so ``log_prob`` is −inf only where the family's
    ``log_base_measure`` is.

    Args:
        points: The nodes, shape ``(..., n, *event_shape)``. Only the support of a ``Density`` may
            have leading batch axes.
        log_weights: The log of each node's weight, shape ``(..., n)``. It may be −inf.

    Raises:
        TypeError: If an argument is not an array of real numbers.
        ValueError: If ``points`` is a scalar, is empty, or is a sequence of more than 2²⁷ points.

    Examples:
        Simpson's rule on [0, 1] gives the mean of the uniform distribution:

        >>> simpson = ig.Quadrature([0.0, 0.5, 1.0], jnp.log(jnp.array([1, 4, 1]) / 6))
        >>> family = ig.Family.from_statistics(lambda x: x, simpson)
        >>> print(f"{ig.to_mean(family, [0.0])[0]:.4f}")
        0.5000
    """

    points: ArrayInput
    log_weights: ArrayInput

    def __post_init__(self) -> None:
        log_weights = _convert_wide_integers(as_array(self.log_weights, "log_weights"))
        vars(self).update(points=_validate_points(self.points), log_weights=log_weights)

    def build_operands(self, event_shape: Shape) -> Self:
        points = _build_points_operand(self.points, event_shape)
        log_weights = Operand(self.log_weights, "log_weights", ("nodes",), ValidationMode.NOT_NAN)
        return self.replace_unchecked(points=points, log_weights=log_weights)

    def get_fixed_nodes(self, dtype: DTypeLike) -> tuple[Array, Array]:
        return jnp.asarray(self.points, dtype), jnp.asarray(self.log_weights, dtype)

    def get_layout(self) -> tuple[int, Shape]:
        if self.log_weights.shape != self.points.shape[:1]:
            raise ValueError(
                f"`log_weights` must have one entry for each point, shape {self.points.shape[:1]}, "
                f"but has shape {self.log_weights.shape}."
            )
        return len(self.points), self.points.shape[1:]


class Finite(Support):
    """A finite set of outcomes, with the counting measure.

    Args:
        points: The outcomes, shape ``(..., n, *event_shape)``. Each entry has weight 1. Only the
            support of a ``Density`` may have leading batch axes.

    Raises:
        TypeError: If ``points`` is not an array of real numbers.
        ValueError: If ``points`` is a scalar, is empty, or is a sequence of more than 2²⁷ points.

    Examples:
        A spin has ψ(θ) = log(2 cosh θ):

        >>> spin = ig.Family.from_statistics(lambda x: x, ig.Finite([-1, 1]))
        >>> print(f"{ig.log_partition(spin, [0.0]):.4f}")
        0.6931
    """

    points: ArrayInput

    def __post_init__(self) -> None:
        vars(self).update(points=_validate_points(self.points))

    def build_operands(self, event_shape: Shape) -> Self:
        return self.replace_unchecked(points=_build_points_operand(self.points, event_shape))

    def get_fixed_nodes(self, dtype: DTypeLike) -> tuple[Array, Array]:
        return jnp.asarray(self.points, dtype), jnp.zeros(len(self.points), dtype)

    def get_layout(self) -> tuple[int, Shape]:
        return len(self.points), self.points.shape[1:]

    def contains_point(self, x: Array) -> Array:
        return contains_row(x.ravel(), jnp.reshape(self.points, (-1, x.size)))


class Classes(Support):
    """The equivalent of ``Finite(arange(count))`` that passes no array to each call."""

    static_fields: ClassVar = ("count",)
    count: int

    def get_fixed_nodes(self, dtype: DTypeLike) -> tuple[Array, Array]:
        return jnp.arange(self.count, dtype=dtype), jnp.zeros(self.count, dtype)

    def contains_point(self, x: Array) -> Array:
        return Counts().contains_point(x) & (x < self.count)


class Counts(Support):
    """The nonnegative integers 0, 1, 2, …, with the counting measure.

    Sums are adaptive. One that has not converged by about 1e12 gives NaN, or the status
    ``NOT_CONVERGED`` in a projection.

    Examples:
        >>> source = ig.Density(lambda x: -0.5 * x**2, ig.Counts())
        >>> source.support
        Counts()
    """

    def build_mesh(self, dtype: DTypeLike, has_location_hint: bool) -> CountMesh:
        """Returns the mesh that ``find_rule`` refines."""
        return CountMesh(dtype, has_location_hint)

    def find_rule(self, request: RuleRequest) -> QuadratureRule:
        has_location_hint = request.location_hint is not None
        return request.refine_mesh(self.build_mesh(request.dtype, has_location_hint))

    def contains_point(self, x: Array) -> Array:
        return mark_support_mask((x >= 0) & (x == jnp.floor(x)))

    def sample_point(
        self, key: PRNGKey, rule: QuadratureRule, probabilities: Array, log_density: ArrayFn
    ) -> Array:
        log_density = convert_closure(log_density, rule.points[0])
        probabilities, log_density = lax.stop_gradient((probabilities, log_density))
        has_location_hint = True  # The rule of a family's member is always found with one.
        mesh = self.build_mesh(probabilities.dtype, has_location_hint)
        return mesh.sample_point(key, rule.panel_bounds, probabilities, log_density)


class Interval(Support):
    """The real numbers between ``lower`` and ``upper``, with the Lebesgue measure.

    Integrals are adaptive, and differentiable in finite endpoints. One that does not reach the
    tolerance gives NaN, or the status ``NOT_CONVERGED`` in a projection.

    Args:
        lower: The lower endpoint, which may be −inf. It is a scalar, or of shape ``(...)`` in a
            batched ``Density``.
        upper: The upper endpoint, which may be inf. It broadcasts with ``lower``.
        tolerance: The relative error to reach, as a positive Python number. In a projection, the
            default is 1e-7 for float32 results and 1e-10 for float64. For a family's own ψ,
            entropy and samples it is 1e-10. A ``compute_dtype`` of float32 increases the default.

    Raises:
        ValueError: If the endpoints are numbers and ``lower`` is not less than ``upper``, or if
            ``tolerance`` is not a positive number. Array endpoints in the wrong order fail only
            their own batch element.

    Examples:
        >>> source = ig.Density(lambda x: -(x**4), ig.Interval(0.0))
        >>> source.support
        Interval(lower=0.0, upper=inf, tolerance=None)
    """

    static_fields: ClassVar = ("tolerance",)
    lower: ArrayInput = -math.inf
    upper: ArrayInput = math.inf
    tolerance: float | None = None

    def __post_init__(self) -> None:
        endpoints = (self.lower, self.upper)
        has_scalar_endpoints = all(isinstance(endpoint, numbers.Real) for endpoint in endpoints)
        if has_scalar_endpoints and not self.lower < self.upper:
            raise ValueError(f"`lower` must be less than `upper`, but they are {endpoints}.")
        tolerance: object = self.tolerance
        is_positive_number = isinstance(tolerance, numbers.Real) and float(tolerance) > 0
        if tolerance is not None and not is_positive_number:
            raise ValueError(f"`tolerance` must be a positive Python number, but is {tolerance!r}.")
        for name, endpoint in zip(("lower", "upper"), endpoints, strict=True):
            array = as_array(endpoint, name)
            if (converted := _convert_wide_integers(array)) is not array:
                vars(self)[name] = converted[()]

    def build_operands(self, event_shape: Shape) -> Self:
        interval = super().build_operands(event_shape)
        return interval.replace_unchecked(
            lower=Operand(self.lower, "lower", (), ValidationMode.NOT_NAN),
            upper=Operand(self.upper, "upper", (), ValidationMode.NOT_NAN),
        )

    def build_mesh(
        self, lower: Array, upper: Array, center: Array, scale: Array, has_location_hint: bool
    ) -> IntervalMesh:
        """Returns the mesh that ``find_rule`` refines. ``IntervalMesh`` describes the arguments."""
        return IntervalMesh(lower, upper, center, scale, has_location_hint)

    def find_rule(self, request: RuleRequest) -> QuadratureRule:
        dtype = request.dtype
        lower = lax.stop_gradient(jnp.asarray(self.lower, dtype))
        upper = lax.stop_gradient(jnp.asarray(self.upper, dtype))
        has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)

        # By default the mesh is centered at the midpoint, or one `scale` from the only finite
        # endpoint. The scale grows with that endpoint, so that adding it is not lost to rounding.
        endpoint = jnp.where(has_lower, lower, jnp.where(has_upper, upper, 0))
        scale = jnp.maximum(1, np.finfo(dtype).eps ** 0.5 * jnp.abs(endpoint))
        scale = jnp.where(has_lower & has_upper, upper / 2 - lower / 2, scale)
        center = endpoint + jnp.where(has_lower, scale, jnp.where(has_upper, -scale, 0))
        if request.location_hint is not None:
            probes = center + scale * np.array([-0.5, 0, 0.5], dtype)
            mean, stddev = lax.stop_gradient(request.location_hint(probes))
            # The last test rejects a `stddev` that is NaN or below the rounding error of `mean`.
            is_hint_valid = (lower < mean) & (mean < upper) & (mean + stddev > mean)
            center = jnp.where(is_hint_valid, mean, center)
            scale = jnp.where(is_hint_valid, stddev, scale)

        has_location_hint = request.location_hint is not None
        mesh = self.build_mesh(lower, upper, center, scale, has_location_hint)
        rule = request.refine_mesh(mesh, self.tolerance)
        return rule._replace(is_valid=rule.is_valid & (lower < upper))

    def contains_point(self, x: Array) -> Array:
        dtype = jnp.result_type(x, 1.0)
        x, lower, upper = (
            lax.stop_gradient(jnp.asarray(value, dtype)) for value in (x, self.lower, self.upper)
        )
        is_inside = (lower <= x) & (x <= upper)
        for endpoint in (lower, upper):
            # Either may have been rounded to float32, but an integral endpoint is taken as exact.
            is_inside |= x == round_to_float32(endpoint)
            is_inside |= (round_to_float32(x) == endpoint) & (endpoint != jnp.floor(endpoint))
        return mark_support_mask(is_inside)

    def sample_point(
        self, key: PRNGKey, rule: QuadratureRule, probabilities: Array, log_density: ArrayFn
    ) -> Array:
        x, _ = IntervalMesh.sample_point(key, rule.panel_bounds, probabilities)
        return self.move_with_endpoints(x)[0]

    def attach_node_derivatives(self, rule: QuadratureRule) -> tuple[Array, Array]:
        points, log_stretch = self.move_with_endpoints(rule.points)
        return points, rule.log_weights + log_stretch

    def move_with_endpoints(self, points: Array) -> tuple[Array, Array]:
        """Returns ``points`` and a log weight of 0, with derivatives in the endpoints.

        The points are translated with a single finite endpoint, and scaled between two.
        """
        dtype = points.dtype
        endpoints = jnp.stack([jnp.asarray(self.lower, dtype), jnp.asarray(self.upper, dtype)])
        is_finite = jnp.isfinite(endpoints)
        endpoints = jnp.where(is_finite, endpoints, 0)
        constants = lax.stop_gradient(endpoints)
        deltas = endpoints - constants  # 0, with the derivatives of the endpoints.

        is_bounded = is_finite.all() & (constants[0] < constants[1])
        width_delta = deltas[1] - deltas[0]
        width = jnp.where(is_bounded, constants[1] - constants[0], 1)
        relative_delta = jnp.where(is_bounded, width_delta / width, 0)
        shift = jnp.where(is_finite[0], deltas[0], deltas[1])
        offsets = jnp.where(jnp.isfinite(points), points - constants[0], 0)
        return points + shift + relative_delta * offsets, jnp.log1p(relative_delta)


def check_support(support: object) -> None:
    """Raises a ``TypeError`` unless ``support`` is a ``Support``."""
    if not isinstance(support, Support):
        raise TypeError(
            "`support` must be an `ig.Interval(lower, upper)`, `ig.Counts()`, `ig.Finite(points)` "
            f"or `ig.Quadrature(points, log_weights)`, but is {support!r}."
        )
