"""An exponential family, defined by its log-partition function."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from infogeo_jax._jax.arrays import as_array, is_tracer
from infogeo_jax._jax.callables import wrap_callable
from infogeo_jax._jax.types import ArrayFn, ArrayInput, PRNGKey, PyTree
from infogeo_jax.core import domain, parameters
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.definition import FamilyDefinition, FamilySettings, Hook, StatisticLimit
from infogeo_jax.core.normalization import build_family_arguments
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.points import freeze_shapes, unfreeze_shapes
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Support

_QUADRATURE_FAILURE_HINT = (
    " If the family comes from its statistics, the sum or integral has not converged there: "
    "on an infinite support the density must decay, and statistics with many nonsmooth points "
    "need an `Interval` with a larger `tolerance`."
)


class _Normalization(NamedTuple):
    """The arguments of ``from_statistics`` that define ψ, from which ``replace`` rebuilds it."""

    sufficient_statistics: PyTree
    support: Support
    log_base_measure: PyTree

    def build_arguments(self, reference: ArrayInput | None) -> dict[str, PyTree]:
        """Returns the keyword arguments of ``Family`` that these determine."""
        arguments = build_family_arguments(*self, reference)
        if jax.tree.leaves(self.sufficient_statistics):
            # Without a wrapper, the caller can read the trained weights from this attribute.
            arguments["sufficient_statistics"] = self.sufficient_statistics
        return arguments

    def build_family(self, arguments: dict[str, PyTree]) -> "Family":
        """Returns ``Family(**arguments)``, with these stored for a later ``replace``."""
        return Family(**arguments).replace_hooks(normalization=self)


@jax.tree_util.register_pytree_node_class
class Family(FamilyDefinition):
    """The exponential family log p(x; θ) = θ·t(x) − ψ(θ) + log h(x).

    Every function passed here handles one point or one observation, and may close over traced
    arrays. It may also be a callable pytree, such as an Equinox module or a
    ``jax.tree_util.Partial``. A family is a pytree whose leaves are the arrays of those, each once,
    so an optimizer trains them and nothing else. Families that differ only in their leaves share
    compiled code.

    Args:
        log_partition: ψ, from θ of shape ``(d,)`` to a scalar. It must be NaN or infinite outside
            its domain.
        reference: One θ well inside the domain, shape ``(d,)``. It fixes d and is the solvers'
            default initial guess.
        sufficient_statistics: t, from one observation to shape ``(d,)``.
        log_base_measure: log h, from one observation to a scalar that is −inf outside the support.
            The default is 0.
        event_shape: The shape of one observation.
        support: The set of observations to integrate over, such as ``Interval(0, math.inf)``.
        sampler: Maps ``(key, theta)`` to one observation. Without it, samples come from the
            density on ``support``.
        from_params: Maps the standard parameters, passed as keywords, to θ.
        to_params: Maps θ to a dict of the standard parameters.
        guess: Maps η to an approximate θ, as a solver's initial guess. It never changes a result.
        compute_dtype: float64, or float32 to trade accuracy for speed.
        boundary: ``(lowest, highest)``, each of shape ``()`` or ``(d,)``: the extreme values that
            each statistic takes with positive probability, or ∓inf where there is none. An entry
            of θ may then be −inf where ``lowest`` is finite, and +inf where ``highest`` is.
        recenter: Maps η to the ``Recentering`` that brings this mean near the origin, which keeps
            data such as timestamps accurate.
        expected_log_base_measure: Maps ``(theta, eta)`` to E[log h], for entropies. It is useful
            only if h varies over the support, and avoids an integral.
        param_shapes: The shape of each keyword of ``from_params``, by name. The default is the
            shape that ``to_params`` returns under that name, or else a scalar.
        known: The fixed parameters of the family by name, such as a binomial's ``total_count``,
            for code that inspects the family.
        name: The name of the family in ``repr`` and in error messages.
        check_reference: Whether to evaluate ψ at ``reference`` on construction, which compiles
            it. The value is not checked if it is traced.

    Attributes:
        dim: The length d of θ.
        reference: The reference point, shape ``(d,)``.
        event_shape: The shape of one observation, as a tuple.
        compute_dtype: The NumPy dtype of the arithmetic.
        support: The support, or None.
        boundary: ``(lowest, highest)``, each a float or a tuple of d floats; or None.
        known: A dict of the fixed parameters, which may be empty.
        name: The name, by default ``"Family(dim=d)"``.
        log_partition: ψ as it was passed. Like the functions below, it takes one point and adds
            no batching, validation or change of precision.
        sufficient_statistics: t, or None.
        log_base_measure: log h, or None.
        sampler: The sampler, or None.
        guess: The map from η to an initial guess, or None.
        recenter: The map from η to a ``Recentering``, or None.
        expected_log_base_measure: The map from θ and η to E[log h], or None.

    Raises:
        TypeError: If a function argument is not callable, or ``log_partition`` cannot be traced by
            JAX.
        ValueError: If ``reference`` or ``boundary`` has the wrong shape, ``compute_dtype`` is
            unsupported, or ψ is not a finite scalar at ``reference``.

    Examples:
        >>> gamma = ig.Family(
        ...     lambda theta: ig.special.lgamma(theta[0]) - theta[0] * jnp.log(-theta[1]),
        ...     [1.0, -1.0],
        ... )
        >>> print(f"{ig.to_mean(gamma, [6.0, -2.0])[1]:.4f}")
        3.0000
    """

    def __init__(
        self,
        log_partition: ArrayFn,
        reference: ArrayInput,
        *,
        sufficient_statistics: Callable[[Array], ArrayInput] | None = None,
        log_base_measure: ArrayFn | None = None,
        event_shape: Sequence[int] | int = (),
        support: Support | None = None,
        sampler: Callable[[PRNGKey, Array], Array] | None = None,
        from_params: Callable[..., ArrayInput] | None = None,
        to_params: Callable[[Array], Mapping[str, PyTree]] | None = None,
        guess: Callable[[Array], ArrayInput] | None = None,
        compute_dtype: DTypeLike = jnp.float64,
        boundary: tuple[ArrayInput, ArrayInput] | None = None,
        recenter: Callable[[Array], Recentering] | None = None,
        expected_log_base_measure: Callable[[Array, Array], Array] | None = None,
        param_shapes: Mapping[str, PyTree] | None = None,
        known: Mapping[str, PyTree] | None = None,
        name: str | None = None,
        check_reference: bool = True,
    ) -> None:
        reference = as_array(reference, "reference")
        if reference.ndim != 1 or reference.size == 0:
            raise ValueError(
                f"`reference` must be one point, of shape (d,), but has shape {reference.shape}. "
                "For one parameter, write `[value]`."
            )
        if log_partition is None:
            raise TypeError("`log_partition` must be a function, but is None.")
        if np.dtype(compute_dtype) not in (np.float32, np.float64):
            raise ValueError(f"`compute_dtype` must be float32 or float64, not {compute_dtype}.")

        hooks: dict[str, PyTree] = {
            "log_partition": log_partition,
            "sufficient_statistics": sufficient_statistics,
            "log_base_measure": log_base_measure,
            "sampler": sampler,
            "from_params": from_params,
            "to_params": to_params,
            "guess": guess,
            "recenter": recenter,
            "expected_log_base_measure": expected_log_base_measure,
        }
        hooks = {key: wrap_callable(hook, key) for key, hook in hooks.items()}
        # A NumPy reference can be float64 even while x64 is disabled.
        is_numpy = isinstance(reference, np.ndarray)
        reference_dtype = np.float64 if is_numpy else jnp.result_type(reference, 1.0)
        reference = reference.astype(reference_dtype, copy=False)
        hooks["normalization"] = None
        self._store_definition(hooks, reference, support, dict(known or {}))
        self._settings = FamilySettings(
            dim=reference.size,
            event_shape=tuple(int(size) for size in np.atleast_1d(event_shape)),
            compute_dtype=np.dtype(compute_dtype),
            boundary=None if boundary is None else _validate_boundary(boundary, reference.size),
            param_shapes=freeze_shapes(param_shapes),
            name=name or f"Family(dim={reference.size})",
        )
        if check_reference:
            _check_index_bounds(log_partition, self.dim)
            _check_reference_in_domain(self, reference)

    @staticmethod
    def from_statistics(
        sufficient_statistics: Callable[[Array], ArrayInput],
        support: Support,
        *,
        log_base_measure: ArrayFn | None = None,
        reference: ArrayInput | None = None,
        **options: PyTree,
    ) -> "Family":
        """Builds the family whose ψ is a sum or an integral over ``support``.

        ψ(θ) = log ∫ exp(θ·t(x) + log h(x)) dx.

        Args:
            sufficient_statistics: t, from one observation to shape ``(d,)``, or to a scalar if d
                is 1. It may be a callable pytree, whose arrays become the family's leaves.
            support: An unbatched ``Interval``, ``Counts``, ``Finite`` or ``Quadrature``. It also
                determines ``event_shape``.
            log_base_measure: log h, from one observation to a scalar. The default is 0.
            reference: One θ well inside the domain, shape ``(d,)``. The default is 0.
            **options: Other keyword arguments of ``Family``, except ``event_shape``.

        Returns:
            A ``Family`` of dimension d. Its ψ is NaN where the series or the integral has not
            converged.

        Raises:
            TypeError: If ``support`` is not a support, or a function argument is not callable.
            ValueError: If ``reference`` or the result of a function has the wrong shape, ψ is not
                finite at ``reference``, or ``support`` lists points with more than 2²⁷ statistics
                in total.

        Examples:
            >>> die = ig.Family.from_statistics(lambda x: x, ig.Finite([1, 2, 3, 4, 5, 6]))
            >>> print(ig.to_mean(die, [0.0]))
            [3.5]
        """
        normalization = _Normalization(
            wrap_callable(sufficient_statistics, "sufficient_statistics"),
            support,
            wrap_callable(log_base_measure, "log_base_measure"),
        )
        return normalization.build_family(
            dict(**normalization.build_arguments(reference), **options)
        )

    def from_params(self, **standard_params: ArrayInput) -> Array:
        """Converts standard parameters, such as ``loc`` and ``scale``, to natural parameters.

        Args:
            **standard_params: The parameters by name, each of shape ``(..., *param_shape)``.
                Leading axes broadcast. A scalar is broadcast to ``param_shape``, and None counts
                as omitted.

        Returns:
            θ, of shape ``(..., d)``; NaN where the parameters are invalid, or where rounding θ to
            the result's dtype would move the distribution by more than 0.01 nats. Pass such a
            point as ``ig.Params`` instead.

        Raises:
            TypeError: If a parameter is missing or unknown.
            ValueError: If the family has no ``from_params``, or a shape does not match.

        Examples:
            >>> print(ig.families.normal().from_params(loc=1.0, scale=2.0))
            [ 0.25  -0.125]
        """
        return parameters.compute_natural_params(self, standard_params)

    def to_params(self, theta: ArrayInput) -> dict[str, PyTree]:
        """Converts natural parameters to standard parameters.

        Args:
            theta: Natural parameters, shape ``(..., d)``.

        Returns:
            A dict of the standard parameters by name, each of shape ``(..., *param_shape)``; NaN
            where ``theta`` is outside the domain.

        Raises:
            ValueError: If the family has no ``to_params``, or ``theta`` has the wrong shape.

        Examples:
            >>> params = ig.families.normal().to_params([0.25, -0.125])
            >>> print(params["loc"], params["scale"])
            1.0 2.0
        """
        return parameters.compute_standard_params(self, theta)

    def replace(self, **changes: PyTree) -> "Family":
        """Returns a copy with some of the constructor's arguments changed.

        Args:
            **changes: Keyword arguments of ``Family``. None removes an optional function.
                ``check_reference`` defaults to whether ψ or ``reference`` changes.

        Returns:
            A new ``Family``. A ψ from ``from_statistics`` follows a new ``support``,
            ``sufficient_statistics`` or ``log_base_measure``, unless ``log_partition`` is passed
            too. Nothing else is derived again.

        Raises:
            TypeError: If a keyword is unknown, or as the constructor does.
            ValueError: As the constructor does.

        Examples:
            >>> ig.families.normal().replace(compute_dtype=jnp.float32).compute_dtype
            dtype('float32')
        """
        arguments = self._hooks | self._settings._asdict()
        del arguments["dim"]
        normalization = arguments.pop("normalization")
        arguments.update(
            reference=self.reference,
            support=self.support,
            known=self.known,
            param_shapes=unfreeze_shapes(self._settings.param_shapes),
            check_reference=bool(changes.keys() & {"log_partition", "reference"}),
        )
        arguments |= changes
        if normalization is None or "log_partition" in changes:
            return Family(**arguments)
        # Removing the statistics or the support leaves ψ as it is, because it needs both.
        normalization_changes = {
            name: changes[name] if name == "support" else wrap_callable(changes[name], name)
            for name in changes.keys() & _Normalization._fields
            if changes[name] is not None or name == "log_base_measure"
        }
        if normalization_changes:
            normalization = normalization._replace(**normalization_changes)
            arguments |= normalization.build_arguments(arguments["reference"])
            arguments["check_reference"] = changes.get("check_reference", True)
        return normalization.build_family(arguments)


def _check_index_bounds(log_partition: Hook, dim: int) -> None:
    """Raises a ``ValueError`` if ``log_partition`` indexes past the end of a θ of length ``dim``.

    JAX clamps an out-of-bounds index and NumPy raises, so ψ is called on a NumPy array.
    """
    try:
        with np.errstate(all="ignore"):
            jax.eval_shape(lambda: log_partition(np.ones(dim, np.float32)))
    except IndexError as error:
        raise ValueError(
            f"`log_partition` indexes past the end of a θ of shape {(dim,)}: {error}. "
            "The length of `reference` must be the number of parameters."
        ) from None
    except Exception:
        # ψ need not support NumPy arrays. Any other error is raised again when it is traced.
        pass


def _check_reference_in_domain(family: Family, reference: ArrayInput) -> None:
    """Raises a ``ValueError`` if ψ(``reference``) is concrete and not finite."""
    operand = Operand(reference, "reference", (family.dim,), ValidationMode.UNCHECKED)
    is_in_domain = apply_formula(_is_in_domain, family, operand)
    if not is_tracer(is_in_domain) and not is_in_domain:
        hint = "" if family.support is None else _QUADRATURE_FAILURE_HINT
        raise ValueError(
            f"`log_partition` is not finite at the reference, {reference}. "
            f"Pass a `reference` inside the domain.{hint}"
        )


def _is_in_domain(family: Family, theta: Array, *, call: CallContext) -> Array:
    """Tests one point. It declares ``call`` so that its boolean result is not masked with NaN."""
    return domain.is_in_domain(family, theta)


def _validate_boundary(
    boundary: tuple[ArrayInput, ArrayInput], dim: int
) -> tuple[StatisticLimit, StatisticLimit]:
    """Checks the shapes of the two limits, and returns them as hashable floats or tuples."""
    shapes = [np.shape(limit) for limit in boundary] if isinstance(boundary, Sequence) else []
    if len(shapes) != 2 or any(shape not in ((), (dim,)) for shape in shapes):
        raise ValueError(
            f"`boundary` must be (lowest, highest), each of shape () or {(dim,)}, but is "
            f"{boundary!r}. For statistics that may be 0, write `(0, math.inf)`."
        )
    minimum, maximum = (
        tuple(map(float, limit)) if np.ndim(limit) else float(limit) for limit in boundary
    )
    return minimum, maximum
