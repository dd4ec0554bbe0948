"""Exact nearest neighbors in KL divergence, from one block of the pairwise table at a time."""

import dataclasses
import functools
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.blocks import fold_blocks, map_blocks
from infogeo_jax._jax.encoding import Float64Bits
from infogeo_jax._jax.masked_autodiff import attach_nan_derivative, replace_value
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import AnyArray, ArrayInput, PyTree, PyTreeDef
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.params import Params
from infogeo_jax.core.points import as_point, get_point_shape
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.validation import check_family, validate_integer, validate_operand
from infogeo_jax.geometry.divergences import compute_kl
from infogeo_jax.geometry.kl_tables import PairwiseTerms, PointTerms, compute_kl_table

# These bound the memory: a block of the table has at most so many queries and points, and a block
# of points has at most so many entries.
_MAX_BLOCK_QUERIES = 128
_MAX_BLOCK_POINTS = 8192
_MAX_BLOCK_ENTRIES = 2**20
# Candidates are preselected by the minima of groups of this size, which is cheaper than `top_k`.
_GROUP_SIZE = 32
# The columns of `Index.terms` before η: ψ(θ) and its error bound, then φ(η) and its error bound.
_SCALAR_TERM_COUNT = 4


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["points", "terms", "weights"],
    meta_fields=["name", "structures"],
)
@dataclasses.dataclass(frozen=True)
class Index:
    """Points of one family with their precomputed potentials and means, as ``index`` returns them.

    It is a pytree, to be passed to ``nearest`` as ``points``.

    Attributes:
        points: Natural parameters, shape ``(..., m, d)``.
        terms: For each point, ψ(θ) and φ(η), each followed by a bound on its rounding error, and
            then η. They are stored as uint32 words, so that float64 values are not rounded while
            x64 is disabled. The shape is ``(..., m, d + 4, 2)``, or ``(..., m, d + 4, 1)`` for a
            family that computes in float32.
        name: The name of the family.
        weights: The leaves of the family, which ``nearest`` compares with those of its own.
        structures: The pytree structure of the family, which ``nearest`` compares likewise. The
            tuple is empty after pickling, because most functions cannot be pickled.

    Examples:
        >>> print(ig.index(ig.families.bernoulli(), [[-1.0], [1.0], [3.0]]).terms.shape)
        (3, 5, 2)
    """

    points: AnyArray | Params
    terms: Array
    name: str
    weights: list[PyTree]
    structures: tuple[PyTreeDef, ...] = dataclasses.field(repr=False)

    def __reduce__(self) -> tuple[type, tuple[PyTree, ...]]:
        return Index, (self.points, self.terms, self.name, self.weights, ())

    def __deepcopy__(self, memo: object) -> "Index":
        return self


class _Candidates(NamedTuple):
    """The k nearest points found so far for each query. Both fields have shape ``(n, k)``.

    A key is the divergence, except that the largest finite number encodes inf and −1 encodes NaN.
    A key of inf marks an empty slot.
    """

    keys: Array
    indices: Array


def index(family: Family, points: ArrayInput) -> Index:
    """Precomputes the terms of each point, for repeated calls of ``nearest`` in either direction.

    Args:
        family: The exponential family, of dimension d.
        points: Natural parameters, shape ``(..., m, d)``.

    Returns:
        An ``Index`` to pass to ``nearest`` as ``points``, with the same family. A point outside the
        domain keeps its position, and ``nearest`` skips it.

    Examples:
        >>> bernoulli = ig.families.bernoulli()
        >>> print(ig.nearest(bernoulli, [0.9], ig.index(bernoulli, [[-1.0], [1.0], [3.0]]), 2)[1])
        [1 2]
    """
    check_family(family)
    points = as_point(family, points, "points")
    operand = Operand(points, "points", ("m", family.dim), ValidationMode.UNCHECKED_POINT)
    terms = apply_formula(_encode_terms, family, operand)
    weights, structure = _flatten_family(family)
    # The caller may change a NumPy array in place, and `terms` would then be outdated.
    points, weights = jax.tree.map(
        lambda x: x.copy() if isinstance(x, np.ndarray) else x, (points, weights)
    )
    return Index(points, terms, family.name, weights, (structure,))


def nearest(
    family: Family, queries: ArrayInput, points: ArrayInput | Index, k: int, reverse: bool = False
) -> tuple[Array, Array]:
    """Finds the k points with the smallest KL(query‖point) for each query.

    The search is exact, and never holds the whole table of divergences in memory.

    Args:
        family: The exponential family, of dimension d.
        queries: Natural parameters, shape ``(..., n, d)``, or ``(d,)`` for a single query.
        points: Natural parameters, shape ``(..., m, d)``, or the result of ``index``. Leading axes
            broadcast with ``queries``. Points outside the domain are skipped.
        k: The number of neighbors, a static integer from 1 to m.
        reverse: Whether to rank by KL(point‖query) instead. It is static.

    Returns:
        The divergences and the int32 indices of those points, nearest first. Both have shape
        ``(..., n, k)``, or ``(..., k)`` for a single query. Where the query is outside the domain
        or there are fewer than k valid points, the divergence is NaN and the index is −1. A valid
        pair whose divergence cannot be computed accurately comes first, with a divergence of NaN.

    Raises:
        ValueError: If ``k`` is not an integer from 1 to m, or ``points`` is an index of another
            family or of other weights. If the weights are traced and differ, every divergence is
            NaN instead, and every index is −1.

    Examples:
        >>> points = [[4, -0.5], [2, -0.5]]
        >>> divergences, indices = ig.nearest(ig.families.normal(), [0, -0.5], points, 1)
        >>> print(divergences, indices)
        [2.] [1]
    """
    check_family(family)
    queries = as_point(family, queries, "queries")
    k = validate_integer(k, "k")
    terms_operand = match_operand = None
    if isinstance(points, Index):
        match_operand = _validate_index(family, points)
        word_count = family.compute_dtype.itemsize // 4
        terms_shape = ("m", family.dim + _SCALAR_TERM_COUNT, word_count)
        terms_operand = Operand(points.terms, "the index", terms_shape, ValidationMode.BOUND_ARRAY)
        points = points.points
    points_operand = Operand(points, "points", ("m", family.dim), ValidationMode.UNCHECKED_POINT)
    points_shape = get_point_shape(family, points, "points")
    # `apply_formula` reports an array with fewer axes.
    if len(points_shape) >= 2 and (point_count := points_shape[-2]) < k:
        raise ValueError(f"`k` must be at most the number of points, {point_count}, but is {k}.")
    is_single_query = len(get_point_shape(family, queries, "queries")) == 1
    query_rows = jax.tree.map(lambda x: x[None], queries) if is_single_query else queries
    queries_operand = Operand(
        query_rows, "queries", ("n", family.dim), ValidationMode.UNCHECKED_POINT
    )
    operands = (queries_operand, points_operand, terms_operand, match_operand)
    result = apply_formula(_find_nearest, family, *operands, k=k, reverse=bool(reverse))
    return jax.tree.map(lambda x: x[..., 0, :], result) if is_single_query else result


def _flatten_family(family: Family) -> tuple[list[PyTree], PyTreeDef]:
    """Flattens ``family``, with each random key among its leaves converted to integers."""
    leaves, structure = jax.tree.flatten(family)
    return [
        jax.random.key_data(x) if jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key) else x
        for x in leaves
    ], structure


def _compare_weights(weight: ArrayInput, stored_weight: ArrayInput) -> AnyArray:
    """Returns whether the arrays are equal, for each batch element of ``stored_weight``."""
    shape, stored_shape = np.shape(weight), np.shape(stored_weight)
    batch_rank = len(stored_shape) - len(shape)
    if batch_rank < 0 or stored_shape[batch_rank:] != shape:
        return np.zeros((), bool)
    xp: ModuleType = jnp if is_tracer(weight) or is_tracer(stored_weight) else np
    # While x64 is disabled, the caller's `jit` may have rounded one of the two to float32.
    dtype = jax.dtypes.canonicalize_dtype(np.complex128 if np.iscomplexobj(weight) else np.float64)
    if jnp.issubdtype(jnp.result_type(weight), jnp.inexact):
        weight, stored_weight = xp.asarray(weight, dtype), xp.asarray(stored_weight, dtype)
    is_equal = xp.equal(xp.broadcast_to(weight, stored_shape), stored_weight)
    return is_equal.all(axis=tuple(range(batch_rank, len(stored_shape))))


def _validate_index(family: Family, index: Index) -> Operand | None:
    """Raises a ``ValueError`` unless ``family`` built ``index``, as far as that is known.

    Returns:
        Whether the traced weights are those of ``index``, or None if no weight is traced.
    """
    weights, structure = _flatten_family(family)
    has_same_signature = (family.name, len(weights)) == (index.name, len(index.weights))
    has_same_structure = all(x == structure for x in index.structures)
    if not (has_same_signature and has_same_structure):
        other = "another family of that name" if index.name == family.name else family.name
        raise ValueError(
            f"The index was made for {index.name}, not for {other}. Pass the family that built "
            "it, or call `ig.index` again."
        )
    matches = list(map(_compare_weights, weights, index.weights))
    if not all(is_tracer(match) or match.all() for match in matches):
        raise ValueError(
            f"The index was made for {index.name} with other weights or parameters. Call "
            "`ig.index` again after they change."
        )
    if traced_matches := list(filter(is_tracer, matches)):
        is_match = functools.reduce(jnp.logical_and, traced_matches)
        return Operand(is_match, "the index", (), ValidationMode.BOUND_ARRAY)
    return None


def _get_block_size(family: Family) -> int:
    """Returns the number of points in a block, a multiple of ``_GROUP_SIZE``."""
    max_point_count = _MAX_BLOCK_ENTRIES // family.dim // _GROUP_SIZE * _GROUP_SIZE
    return max(_GROUP_SIZE, min(_MAX_BLOCK_POINTS, max_point_count))


def _encode_terms(family: Family, points: Array, *, call: CallContext) -> Array:
    """Computes ``Index.terms`` for points of shape ``(m, d)``. ψ is NaN for an invalid point."""

    def encode_block(points: Array) -> Array:
        point_terms = PointTerms.from_points(family, points)
        rows, columns = point_terms.build_rows(), point_terms.build_columns()
        psi = jnp.where(columns.is_valid, columns.term, np.nan)
        terms = jnp.column_stack([psi, columns.error, rows.term, rows.error, rows.factor])
        if terms.dtype == np.float64:
            return jnp.asarray(Float64Bits.from_array(terms).words)
        return terms[..., None].view(np.uint32)

    return map_blocks(encode_block, lax.stop_gradient(points), _get_block_size(family))


def _decode_terms(family: Family, points: Array, words: Array, *, as_rows: bool) -> PairwiseTerms:
    """Decodes a block of ``Index.terms`` into the terms of the table's rows or columns."""
    is_float64 = points.dtype == np.float64
    terms = Float64Bits(words).to_array() if is_float64 else words[..., 0].view(points.dtype)
    theta = jax.vmap(functools.partial(domain.replace_infinities, family))(points)
    is_valid = ~jnp.isnan(terms[:, 0])
    if as_rows:
        eta = terms[:, _SCALAR_TERM_COUNT:]
        return PairwiseTerms(theta, is_valid, factor=eta, term=terms[:, 2], error=terms[:, 3])
    return PairwiseTerms(theta, is_valid, factor=theta, term=terms[:, 0], error=terms[:, 1])


def _select_smallest(keys: Array, k: int) -> tuple[Array, Array]:
    """Returns the k smallest keys of each row in ascending order, and their column indices."""
    if jax.device_count() > 1:  # For `top_k`, XLA would gather a sharded batch onto each device.
        columns = jnp.argsort(keys, axis=1)[:, :k].astype(jnp.int32)
        return jnp.take_along_axis(keys, columns, axis=1), columns
    negated_keys, columns = lax.top_k(-keys, k)
    return -negated_keys, columns


def _merge_candidates(candidates: _Candidates, keys: Array, first_index: Array) -> _Candidates:
    """Updates ``candidates`` with the ``keys`` of a block that starts at point ``first_index``."""
    query_count, point_count = keys.shape
    k = candidates.keys.shape[1]
    columns = jnp.broadcast_to(jnp.arange(point_count, dtype=jnp.int32)[None], keys.shape)
    if point_count % _GROUP_SIZE == 0 and point_count > 4 * k * _GROUP_SIZE:
        # The k smallest keys lie in the k groups with the smallest minima. Group j consists of the
        # columns j, j + group_count, j + 2 · group_count, and so on.
        group_count = point_count // _GROUP_SIZE
        group_minima = keys.reshape(query_count, _GROUP_SIZE, -1).min(axis=1)
        _, groups = _select_smallest(group_minima, k)
        columns = (groups[:, None] + columns[:, ::group_count, None]).reshape(query_count, -1)
        keys = jnp.take_along_axis(keys, columns, axis=1)
    keys, selected = _select_smallest(jnp.concatenate([candidates.keys, keys], axis=1), k)
    indices = jnp.concatenate([candidates.indices, first_index + columns], axis=1)
    return _Candidates(keys, jnp.take_along_axis(indices, selected, axis=1))


def _search_blocks(
    family: Family,
    queries: Array,
    points: Array,
    words: Array | None,
    call: CallContext,
    k: int,
    reverse: bool,
) -> tuple[Array, Array]:
    """Returns the divergences and indices of the k nearest points, without derivatives.

    ``words`` is ``Index.terms``, or None to compute the terms of each block of ``points``.
    """
    build_query_terms = PointTerms.build_columns if reverse else PointTerms.build_rows
    build_point_terms = PointTerms.build_rows if reverse else PointTerms.build_columns
    query_terms = build_query_terms(PointTerms.from_points(family, queries))
    max_key = np.finfo(call.dtype).max

    def merge_point_block(
        candidates: _Candidates,
        block: tuple[Array, Array | None],
        first_index: Array,
        is_new: Array,
    ) -> _Candidates:
        block_points, block_words = block
        if block_words is None:
            point_terms = build_point_terms(PointTerms.from_points(family, block_points))
        else:
            point_terms = _decode_terms(family, block_points, block_words, as_rows=reverse)

        def merge_query_block(query_block: tuple[PairwiseTerms, _Candidates]) -> _Candidates:
            query_terms, candidates = query_block
            if reverse:
                divergences = compute_kl_table(family, point_terms, query_terms, call).T
            else:
                divergences = compute_kl_table(family, query_terms, point_terms, call)
            # A NaN divergence sorts first, so that the failure appears in the result.
            keys = jnp.where(jnp.isnan(divergences), -1, jnp.minimum(divergences, max_key))
            keys = jnp.where((point_terms.is_valid & is_new)[None], keys, np.inf)
            return _merge_candidates(candidates, keys, first_index)

        return map_blocks(merge_query_block, (query_terms, candidates), _MAX_BLOCK_QUERIES)

    shape = (len(queries), k)
    empty = _Candidates(jnp.full(shape, np.inf, call.dtype), jnp.full(shape, -1, jnp.int32))
    # The leading axis of the result is over the shards of `points`.
    per_shard = fold_blocks(merge_point_block, empty, (points, words), _get_block_size(family))
    keys, selected = _select_smallest(jnp.concatenate(per_shard.keys, axis=1), k)
    indices = jnp.take_along_axis(jnp.concatenate(per_shard.indices, axis=1), selected, axis=1)
    is_found = query_terms.is_valid[:, None] & (keys < np.inf)
    divergences = jnp.where(keys == max_key, np.inf, keys)
    return jnp.where(is_found & (keys >= 0), divergences, np.nan), jnp.where(is_found, indices, -1)


def _find_nearest(
    family: Family,
    queries: Array,
    points: Array,
    words: Array | None,
    has_same_weights: Array | None,
    *,
    call: CallContext,
    k: int,
    reverse: bool,
) -> tuple[Array, Array]:
    """Evaluates ``nearest`` for one batch element. Only the selected pairs are differentiated."""
    if has_same_weights is not None:
        queries += jnp.where(has_same_weights, 0, np.nan)
    constants = lax.stop_gradient((family, queries, points))
    divergences, indices = save_residuals(_search_blocks(*constants, words, call, k, reverse))

    def attach_kl_derivative(query: Array, point: Array, value: Array) -> Array:
        finite_query, _ = validate_operand(family, query, ValidationMode.POINT)
        finite_point, _ = validate_operand(family, point, ValidationMode.POINT)
        p, q = (finite_point, finite_query) if reverse else (finite_query, finite_point)
        kl = compute_kl(family, p, q, call, ~jnp.isnan(value))
        return attach_nan_derivative(replace_value(kl, value), ~jnp.isnan(value), [query])

    attach_derivatives = jax.vmap(jax.vmap(attach_kl_derivative, in_axes=(None, 0, 0)))
    return attach_derivatives(queries, points[indices], divergences), indices
