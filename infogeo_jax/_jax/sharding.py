"""Sharding of batched results on meshes with explicit axes."""

from collections.abc import Callable, Mapping

import jax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from infogeo_jax._jax.encoding import Arguments, is_float64_bits
from infogeo_jax._jax.types import PyTree

# An entry of a `PartitionSpec`: the mesh axes over which one array axis is sharded.
type _MeshAxes = str | tuple[str, ...] | None


def _collect_mesh_axes(
    arguments: Arguments, ranks: Mapping[str, int]
) -> tuple[list[_MeshAxes], dict[int, _MeshAxes]]:
    """Returns the mesh axes that shard ``arguments``.

    Returns:
        The mesh axes of each axis of the broadcast batch, and those of each sharded row axis, keyed
        by its length. A row axis is the first axis within a batch element.
    """
    # Keyed by the distance from the last batch axis, since broadcasting aligns trailing axes.
    batch_axes: dict[int, _MeshAxes] = {}
    row_axes: dict[int, _MeshAxes] = {}
    for name, rank in ranks.items():
        x = arguments[name]
        aval = jax.typeof(x.words if is_float64_bits(x) else x)
        spec = tuple(aval.sharding.spec)
        batch_rank = len(x.shape) - rank
        for distance, mesh_axes in enumerate(spec[:batch_rank][::-1]):
            if batch_axes.get(distance) is None:
                # A mesh axis can shard only one axis of an array.
                batch_axes[distance] = None if mesh_axes in batch_axes.values() else mesh_axes
        if rank and spec[batch_rank] is not None:
            row_axes[aval.shape[batch_rank]] = spec[batch_rank]
    return [batch_axes[distance] for distance in sorted(batch_axes, reverse=True)], row_axes


def preserve_batch_sharding(
    function: Callable[[PyTree, Arguments], PyTree],
    shared: PyTree,
    arguments: Arguments,
    ranks: Mapping[str, int],
) -> PyTree:
    """Computes ``function(shared, arguments)``, with results that are sharded like the arguments.

    With explicit mesh axes, every intermediate array would need its sharding stated. So the
    compiler chooses the shardings inside ``function``, and only those of the results are specified.

    Args:
        function: A function whose results start with the broadcast batch axes of ``arguments``.
        shared: A pytree without batch axes.
        arguments: The batched arrays. A result inherits the sharding of their batch axes, and that
            of a row axis (the first within a batch element) on an axis of the same length.
        ranks: For each argument, the number of axes of one batch element.
    """
    leaves = jax.tree.leaves((shared, arguments))
    meshes = [jax.typeof(x).sharding.mesh for x in leaves] + [jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(shared, arguments)
    batch_axes, row_axes = _collect_mesh_axes(arguments, ranks)

    def choose_sharding(result_type: jax.ShapeDtypeStruct) -> NamedSharding:
        spec = list(batch_axes)
        for length in result_type.shape[len(batch_axes) :]:
            mesh_axes = row_axes.get(length)
            spec.append(None if mesh_axes in spec else mesh_axes)
        return NamedSharding(mesh, PartitionSpec(*spec))

    def wrap_in_auto_axes(out_sharding: PyTree) -> Callable[[PyTree, Arguments], PyTree]:
        return auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)

    with jax.sharding.use_abstract_mesh(mesh):
        if row_axes:
            replicated = NamedSharding(mesh, PartitionSpec())
            result_types = jax.eval_shape(wrap_in_auto_axes(replicated), shared, arguments)
        else:
            # One sharding fits every result, so a placeholder saves tracing `function` twice.
            result_types = jax.ShapeDtypeStruct((), bool)
        return wrap_in_auto_axes(jax.tree.map(choose_sharding, result_types))(shared, arguments)
