"""The result of a projection or a fit."""

import dataclasses
import textwrap
from typing import Self

import jax
import numpy as np
from jax import Array

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.types import PyTree
from infogeo_jax.core.params import Params
from infogeo_jax.core.status import Status

# An error message lists this many batch indices for each status, so that it stays readable.
_MAX_LISTED_INDICES = 5


def _format_location(is_failed: np.ndarray) -> str:
    """Formats the count and the first indices of the failed batch elements, if there is a batch."""
    if not is_failed.ndim:
        return ""
    indices = [i[0] if len(i) == 1 else tuple(i) for i in np.argwhere(is_failed).tolist()]
    listed = ", ".join(map(str, indices[:_MAX_LISTED_INDICES]))
    if len(indices) > _MAX_LISTED_INDICES:
        listed += ", ..."
    return f" in {len(indices)} of {is_failed.size} elements, at {listed}"


def _format_field(name: str, value: object) -> str:
    """Formats one field for ``repr``: statuses by name and count, and arrays abbreviated."""
    if name == "status" and isinstance(value, jax.Array) and not is_tracer(value):
        codes, counts = np.unique(value, return_counts=True)
        return ", ".join(
            f"{count} × {Status(code).name}" if value.ndim else Status(code).name
            for code, count in zip(codes, counts, strict=True)
        )
    with np.printoptions(precision=5, threshold=12, edgeitems=2):
        return textwrap.indent(str(value), " " * (len(name) + 4)).lstrip()


class Result:
    """The base class of the results of solves, which reports their failures.

    Attributes:
        status: An ``ig.Status`` for each batch element, as int32.
    """

    status: Array

    def raise_if_failed(self) -> Self:
        """Raises an error unless every batch element has the status ``SUCCESS`` or ``BOUNDARY``.

        Returns:
            This result, unchanged, so that the call can be chained.

        Raises:
            RuntimeError: If any batch element failed. The message has one line for each status,
                with the first five batch indices, the meaning of the status and what to try.
            TypeError: If ``status`` is a tracer, as under ``jit`` or ``vmap``. Mask with
                ``converged`` there instead.

        Examples:
            No Poisson distribution has a mean of −1.

            >>> solution = ig.m_project(ig.families.poisson(), ig.Moments([[3.0], [-1.0]]))
            >>> solution.raise_if_failed()  # doctest: +ELLIPSIS
            Traceback (most recent call last):
                ...
            RuntimeError: NO_SOLUTION in 1 of 2 elements, at 1: ...
        """
        if is_tracer(self.status):
            raise TypeError(
                "`raise_if_failed` needs concrete values, and cannot run under `jit` or `vmap`. "
                "Return the solution and call it outside, or mask with `solution.converged`."
            )
        statuses = np.asarray(self.status)
        lines = []
        for status in map(Status, np.unique(statuses[statuses > Status.BOUNDARY])):
            is_failed = statuses == status
            line = f"{status.name}{_format_location(is_failed)}: {status.message}."
            if status != Status.INVALID_INPUT:
                line += self._describe_stop(tuple(np.argwhere(is_failed)[0]))
            lines.append(line)
        if lines:
            raise RuntimeError("\n".join(lines))
        return self

    def _describe_stop(self, index: tuple[int, ...]) -> str:
        """Returns a suffix for the error message, about the failed batch element at ``index``."""
        return ""

    def __repr__(self) -> str:
        lines = [
            f"  {name}: {_format_field(name, value)}\n"
            for name, value in vars(self).items()
            if value is not None
        ]
        return f"{type(self).__name__}(\n{''.join(lines)})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Solution(Result):
    """The result of a projection or a fit, as a pytree.

    Every field has the batch axes ``...`` first. Where ``converged`` is false, the floating-point
    fields are NaN, except for ``last_iterate`` and ``residual``.

    Attributes:
        theta: The natural parameters of the optimal member, shape ``(..., d)``.
        coordinates: The optimum in the set's own coordinates: θ for the whole family, the u of a
            ``NaturalAffine`` or ``Curved``, or the Lagrange multipliers of constraints, bounds or a
            ball.
        value: The objective at the optimum, shape ``(...)``. Each source documents its objective.
        status: An ``ig.Status``, as int32, shape ``(...)``.
        converged: Whether ``status`` is ``SUCCESS`` or ``BOUNDARY``, shape ``(...)``.
        num_steps: The number of solver steps, shape ``(...)``.
        last_iterate: The θ at which the solver stopped, shape ``(..., d)``. Pass it as ``start`` to
            resume the solve. It has no gradient.
        residual: The error in the constraints or moments at ``last_iterate``. It has no gradient.
        log_likelihood: For a fit, the total over the data, shape ``(...)``. Otherwise None.
        covariance: For a fit, the asymptotic covariance of the k flattened ``coordinates``, shape
            ``(..., k, k)``, which is NaN unless ``status`` is ``SUCCESS``. None for a projection,
            where the coordinates are multipliers, or where k exceeds 2,048.
        log_normalizer: The log of the total mass of a ``Density`` or ``Tilted`` source, shape
            ``(...)``. Otherwise None.
        params: If the source is a ``Params``, the optimal member as a ``Params`` with the same
            keys, computed before θ is rounded. Otherwise None. For a family of your own, it has
            those keys of the source that ``to_params`` returns.

    Examples:
        The Poisson distribution of mean 3 has θ = log 3, and none has a mean of −1.

        >>> solution = ig.m_project(ig.families.poisson(), ig.Moments([[3.0], [-1.0]]))
        >>> print(solution.converged)
        [ True False]
        >>> print(f"{solution.theta[0, 0]:.4f} {solution.theta[1, 0]:.4f}")
        1.0986 nan
    """

    theta: Array
    coordinates: PyTree
    value: Array
    status: Array
    converged: Array
    num_steps: Array
    last_iterate: Array
    residual: PyTree
    log_likelihood: Array | None = None
    covariance: Array | None = None
    log_normalizer: Array | None = None
    params: Params | None = None

    def _describe_stop(self, index: tuple[int, ...]) -> str:
        leaves = jax.tree.leaves(self.residual)
        residuals = np.concatenate([np.ravel(np.asarray(leaf)[index]) for leaf in leaves])
        largest_index = np.argmax(np.abs(residuals))
        num_steps = np.asarray(self.num_steps)[index]
        return (
            f" The first stopped after {num_steps} steps, with its largest "
            f"residual, {residuals[largest_index]:.3g}, in entry {largest_index}."
        )
