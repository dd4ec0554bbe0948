"""Support for ``shard_map``, whose types record the mesh axes over which each value varies.

Under that check, a loop's carry must start with the variance that it ends with, and a custom
derivative must cast its replicated operands. A precision scope avoids both requirements for all
code inside it. It has no collectives, so each device computes its results from its own inputs. The
body is therefore traced without the check, and the scope as a whole is typed like an elementwise
operation: every input and output varies over the axes over which any input does.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import jax
from jax import Array, lax
from jax._src import config, core
from jax.core import ShapedArray

from infogeo_jax._jax.equations import Jaxpr
from infogeo_jax._jax.types import PyTree


def disable_variance_check() -> AbstractContextManager[None]:
    """Returns a context that traces as ``shard_map(check_vma=False)`` does."""
    return config._check_vma(False)


def get_varying_axes(avals: Iterable[ShapedArray]) -> frozenset[str]:
    """Returns the mesh axes over which any of ``avals`` varies, or none if nothing checks that."""
    if not config._check_vma.value:
        return frozenset()
    return frozenset().union(*(aval.mat.varying for aval in avals))


def set_varying_axes(aval: core.AbstractValue, axes: frozenset[str] = frozenset()) -> ShapedArray:
    """Returns ``aval`` as the type of a value that varies over exactly ``axes``."""
    assert isinstance(aval, ShapedArray)
    return aval.update(manual_axis_type=core.ManualAxisType(varying=axes))


def erase_variance(tree: PyTree) -> PyTree:
    """Replaces each array whose type records manual axes by a type without them, for tracing."""

    def erase_leaf(x: Array) -> Array | ShapedArray:
        aval = jax.typeof(x)
        return x if aval.mat.empty else set_varying_axes(aval)

    return jax.tree.map(erase_leaf, tree)


def _cast_to_varying(axes: frozenset[str], x: Array) -> Array:
    return lax.pcast(x, tuple(axes - jax.typeof(x).mat.varying), to="varying")


def broadcast_variance(arrays: Sequence[Array]) -> list[Array]:
    """Casts ``arrays`` to vary over the same axes. The transpose sums a gradient over devices."""
    axes = get_varying_axes(map(jax.typeof, arrays))
    return [_cast_to_varying(axes, x) for x in arrays]


def run_while_loop[T](should_continue: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """Runs ``lax.while_loop`` outside a scope, casting ``state`` to the variance of ``step``."""
    if config._check_vma.value:
        step_types = jax.make_jaxpr(step)(state).out_avals
        axes = get_varying_axes([*step_types, *map(jax.typeof, jax.tree.leaves(state))])
        cast_state = functools.partial(jax.tree.map, functools.partial(_cast_to_varying, axes))
        return lax.while_loop(should_continue, lambda x: cast_state(step(x)), cast_state(state))
    return lax.while_loop(should_continue, step, state)


def check_no_collectives(jaxpr: Jaxpr) -> None:
    """Raises a ``TypeError`` if ``jaxpr`` uses an axis of a ``shard_map`` that checks variance.

    Without the check, the derivative of a ``psum`` would be too large by the number of devices.
    """
    used_axes = {x.name for x in jaxpr.effects if isinstance(x, core.NamedAxisEffect)}
    axes = used_axes.intersection(jax.sharding.get_abstract_mesh().manual_axes)
    if axes and config._check_vma.value:
        raise TypeError(
            f"A function passed to infogeo_jax uses the `shard_map` axes {sorted(map(str, axes))}, "
            "in a collective or in `axis_index`. Each device must be able to evaluate it alone. "
            "Compute that value outside the function, or shard the arrays without `shard_map`."
        )
