"""Finds the standard parameters from which the operands of ψ's matrix functions are computed.

``from_params`` packs a precision matrix into θ, and ψ unpacks it, in any layout and by any
algorithm. So the composition is evaluated once at trace time, on probes, and is compared with each
way in which a parameter can give that matrix. An identity between smooth programs that holds at
random points holds everywhere. The probes span many scales and ratios of parameters, and include 0
and 1, so a floor, a clip, a jitter or a mask that changes the result shows as a mismatch.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.closures import convert_closure, depends_on_argument
from infogeo_jax._jax.types import PyTree, Shape
from infogeo_jax.compiler.matrix_calls import MatrixCalls
from infogeo_jax.core.family import Family
from infogeo_jax.core.observations import evaluate_statistics
from infogeo_jax.core.points import call_from_params

# Two probes of scale 1, two huge ones, a tiny and an ill-conditioned one, and last one whose
# matrices are neither triangular nor symmetric.
_PROBE_COUNT = 7
_HUGE_PROBE_INDEX, _TINY_PROBE_INDEX = 2, 4
_POWER_DECIMALS = 4  # The power in the operand of a logarithm is a short fraction, such as −½.
# Within what a symmetric parameter may have. A match must depend only on the symmetric part.
_PROBE_ASYMMETRY = 1e-4
# The program runs only once, so LLVM's optimizations would cost more than they save.
_PROBE_COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}


class MatrixRole(enum.Enum):
    """How a parameter M gives the matrix (S Sᵀ)⁻¹."""

    COVARIANCE = enum.auto()  # S Sᵀ is M.
    PRECISION = enum.auto()  # (S Sᵀ)⁻¹ is M.
    COVARIANCE_FACTOR = enum.auto()  # S is M.
    PRECISION_FACTOR = enum.auto()  # (S Sᵀ)⁻¹ is M Mᵀ.

    @property
    def is_factor(self) -> bool:
        """Whether M is lower triangular. Otherwise it is symmetric."""
        return self in (MatrixRole.COVARIANCE_FACTOR, MatrixRole.PRECISION_FACTOR)


class MatrixSource(NamedTuple):
    """A standard parameter that gives a matrix.

    Attributes:
        leaf_index: Its index among the leaves of the parameters.
        role: How it gives S.
        is_scalar: Whether each of its entries is a 1 × 1 factor.
        is_strict: Whether it is invalid unless it is triangular, symmetric or, as a scalar,
            positive. Otherwise ``from_params`` reads only that part of it.
    """

    leaf_index: int
    role: MatrixRole
    is_scalar: bool = False
    is_strict: bool = True


class CallMatch(NamedTuple):
    """The operands of one call: A = matrix_scale·(S Sᵀ)⁻¹, and v = vector_scale·(S Sᵀ)⁻¹ x.

    Attributes:
        matrix: The parameter that gives S.
        matrix_scale: A constant.
        vector_index: The index of the leaf x, or None for a logarithm.
        vector_scale: A constant, or 1 for a logarithm.
        power: For a scalar logarithm, the exponent of (S Sᵀ)⁻¹ in its operand. Otherwise 1.
    """

    matrix: MatrixSource
    matrix_scale: float
    vector_index: int | None = None
    vector_scale: float = 1.0
    power: float = 1.0

    @property
    def quadratic_scale(self) -> float:
        """The ratio of vᵀ A⁻¹ v to ‖S⁻¹x‖²."""
        return self.vector_scale**2 / self.matrix_scale


def _get_tolerance(dtype: np.dtype) -> float:
    """Returns the relative error that rounding can explain in a probe."""
    return float(np.finfo(dtype).eps) ** 0.6


def _build_probe_scales(size: int, dtype: np.dtype) -> np.ndarray:
    """Returns the scale of each of ``size`` coordinates in each probe."""
    exponent = np.finfo(dtype).maxexp // 10  # Its eighth power is finite.
    exponents = np.zeros((_PROBE_COUNT, size))
    exponents[2:4], exponents[4] = exponent, -exponent
    exponents[5] = np.linspace(-exponent / 5, exponent / 5, size).round()
    return 2.0**exponents


def _sample_vectors(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Returns the probes of a parameter that is no matrix, with both signs at each large scale."""
    scales = _build_probe_scales(shape[-1] if shape else 1, dtype)
    noise = rng.uniform(0.5, 1, (_PROBE_COUNT, *shape))
    noise[1::2] *= -1
    return noise * scales.reshape(-1, *[1] * (len(shape) - 1), *shape[-1:])


def _sample_scales(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Returns the probes of a scalar factor. Only the last is negative."""
    scales = abs(_sample_vectors(rng, shape, dtype))
    scales[-1] *= -1
    return scales


def _sample_matrices(
    rng: np.random.Generator, shape: Shape, dtype: np.dtype, is_factor: bool
) -> np.ndarray:
    """Returns the probes of a lower triangular or a positive-definite parameter."""
    size = shape[-1]
    scales = _build_probe_scales(size, dtype).reshape(-1, *[1] * (len(shape) - 1), size)
    factors = np.eye(size) + rng.uniform(-1, 1, (_PROBE_COUNT, *shape)) / (2 * size)
    upper = np.triu(factors, 1)
    factors = np.tril(factors)
    if is_factor:
        factors[1, ..., 0] *= -1
        factors[-1] += upper[-1]
        return scales.mT * factors
    matrices = factors @ factors.mT + _PROBE_ASYMMETRY * upper
    matrices[-1] += (np.tri(size) - np.tri(size).T) / 8
    return scales.mT * matrices * scales


def _evaluate_now(function: Callable[[PyTree], PyTree], probes: PyTree) -> PyTree:
    """Compiles and runs ``function(probes)`` while the caller is being traced.

    The family's traced arrays have no value yet. A result that depends on one is NaN, and so
    matches nothing.
    """
    closure = convert_closure(function, probes)
    unknowns = [np.zeros(x.shape, x.dtype) for x in closure.args]

    def mask_result(index: int, result: Array) -> np.ndarray:
        is_unknown = bool(unknowns) and depends_on_argument(
            lambda arrays: jax.tree.leaves(closure.func(*arrays, probes))[index], unknowns
        )
        return np.full(result.shape, np.nan, result.dtype) if is_unknown else np.asarray(result)

    # The caller's debugging options are about the caller's own arrays.
    with jax.disable_jit(False), jax.debug_nans(False), jax.transfer_guard("allow"):
        compiled = jax.jit(closure.func).lower(*unknowns, probes).compile(_PROBE_COMPILER_OPTIONS)
        results, structure = jax.tree.flatten(compiled(*unknowns, probes))
        return jax.tree.unflatten(structure, [mask_result(*item) for item in enumerate(results)])


def _is_close(actual: np.ndarray, expected: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Compares each slice along the first axis, relative to its largest entry."""
    error, size = (abs(x).reshape(len(x), -1).max(-1) for x in (actual - expected, expected))
    return error <= _get_tolerance(dtype) * size


def _fit_scale(
    actual: np.ndarray, expected: np.ndarray, dtype: np.dtype
) -> tuple[float, np.ndarray]:
    """Returns the c with ``actual`` ≈ c·``expected`` in the first probe, and where that holds."""
    scale = float(np.vdot(expected[0], actual[0]) / np.vdot(expected[0], expected[0]))
    return scale, _is_close(actual, scale * expected, dtype)


def _compute_square_roots(probes: np.ndarray, role: MatrixRole) -> np.ndarray:
    """Returns an S for each probe of a matrix-valued parameter."""
    probes = probes.astype(float)
    factors = np.tril(probes) if role.is_factor else np.linalg.cholesky((probes + probes.mT) / 2)
    is_inverted = role in (MatrixRole.PRECISION, MatrixRole.PRECISION_FACTOR)
    return np.linalg.inv(factors).mT if is_inverted else factors


def _match_logarithm(
    operand: np.ndarray, scales: np.ndarray, source: MatrixSource
) -> CallMatch | None:
    """Matches the ``operand`` of a scalar logarithm with any power of a parameter."""
    variances = _compute_square_roots(scales, source.role) ** 2
    # Between the first probe and a huge one, the quotient is accurate to a few roundings.
    power = -np.log(operand[2] / operand[0]).mean() / np.log(variances[2] / variances[0]).mean()
    power = float(np.round(power, _POWER_DECIMALS))
    scale, is_match = _fit_scale(operand * variances**power, np.ones(operand.shape), operand.dtype)
    return CallMatch(source, scale, power=power) if scale > 0 and is_match[:-1].all() else None


def _match_linear_operands(
    operands: Sequence[np.ndarray], probes: Mapping[int, np.ndarray], source: MatrixSource
) -> CallMatch | None:
    """Matches ``[A]`` or ``[v, A]`` with the parameter ``source`` and with one of ``probes``."""
    dtype = operands[0].dtype
    # The expansions of factors hold only for operands that are linear in θ.
    if not all(_is_close(x[-1:], x[:1] + x[1:2], dtype).all() for x in operands):
        return None
    *vectors, matrix = (x[:-1] for x in operands)
    roots = _compute_square_roots(probes[source.leaf_index], source.role)
    identity = np.broadcast_to(np.eye(matrix.shape[-1]), matrix.shape)
    matrix_scale, is_match = _fit_scale(roots.mT @ matrix @ roots, identity, dtype)
    # Only `square_over` has a value for a negative A.
    if not ((matrix_scale > 0 or source.is_scalar) and is_match[:-1].all()):
        return None
    source = source._replace(is_strict=not is_match[-1])
    if not vectors:
        return CallMatch(source, matrix_scale)
    for index, probe in probes.items():
        if index != source.leaf_index and probe.shape == vectors[0].shape:
            expected = np.linalg.solve(roots, probe)
            vector_scale, is_match = _fit_scale(roots.mT @ vectors[0], expected, dtype)
            if vector_scale != 0 and is_match[:-1].all():
                return CallMatch(source, matrix_scale, index, vector_scale)
    return None


def _match_call(
    operands: Sequence[np.ndarray], probes: Sequence[np.ndarray], source: MatrixSource
) -> CallMatch | None:
    """Matches the ``operands`` of one call with ``source``, after making each array a matrix."""
    if probes[source.leaf_index].shape[1:] != operands[-1].shape[1:]:
        return None
    if source.is_scalar:
        operands, probes = ([x[..., None, None] for x in arrays] for arrays in (operands, probes))
        if len(operands) == 1:
            return _match_logarithm(operands[0][:-1], probes[source.leaf_index], source)
        return _match_linear_operands(operands, dict(enumerate(probes)), source)
    columns = {i: x if i == source.leaf_index else x[..., None] for i, x in enumerate(probes)}
    return _match_linear_operands(
        [*(x[..., None] for x in operands[:-1]), operands[-1]], columns, source
    )


def _require_linear_scalars(matches: Mapping[int, CallMatch]) -> dict[int, CallMatch]:
    """Keeps a logarithm only if a ``square_over`` shows that its parameter gives a linear A."""
    sources = {
        x.matrix.leaf_index: x.matrix for x in matches.values() if x.vector_index is not None
    }
    return {
        index: match._replace(matrix=sources.get(match.matrix.leaf_index, match.matrix))
        for index, match in matches.items()
        if not match.matrix.is_scalar or match.matrix.leaf_index in sources
    }


def _add_mixed_probes(
    probes: Sequence[np.ndarray], sources: Sequence[MatrixSource]
) -> list[np.ndarray]:
    """Inserts, before the last probe, those in which the parameters do not vary together.

    In two, ``sources`` and the other leaves have opposite scales. In the rest, one other leaf is 0
    or 1, which ``from_params`` may read as a mask.
    """
    source_indices = {source.leaf_index for source in sources}
    other_indices = sorted(set(range(len(probes))) - source_indices)
    flags = [(index, value) for index in other_indices for value in (0, 1)]
    extended = []
    for index, probe in enumerate(probes):
        huge, tiny = probe[_HUGE_PROBE_INDEX], probe[_TINY_PROBE_INDEX]
        rows = [huge, tiny] if index in source_indices else [tiny, huge]
        rows += [np.full_like(huge, value) if i == index else probe[0] for i, value in flags]
        extended.append(np.stack([*probe[:-1], *rows, probe[-1]]))
    return extended


def _sample_probes(
    family: Family, calls: MatrixCalls, standard_params: Mapping[str, PyTree]
) -> tuple[list[np.ndarray], list[MatrixSource]]:
    """Returns the probes of each leaf of ``standard_params``, and the sources to try.

    A parameter is tried as a scalar factor if its name ends in ``scale``, as a Cholesky factor if
    it ends in ``tril``, and else as a symmetric matrix.
    """
    indices = range(len(calls.equations))
    kinds = {(calls.is_elementwise(index), calls.get_matrix_shape(index)) for index in indices}
    entries, _ = jax.tree.flatten_with_path(standard_params)
    rng, dtype = np.random.default_rng(0), family.compute_dtype
    probes, sources = [], []
    for index, (path, leaf) in enumerate(entries):
        name = jax.tree_util.keystr(path, simple=True)
        if name.endswith("scale") and (True, leaf.shape) in kinds:
            probe = _sample_scales(rng, leaf.shape, dtype)
            sources.append(MatrixSource(index, MatrixRole.COVARIANCE_FACTOR, is_scalar=True))
        elif (False, leaf.shape) in kinds:
            is_factor = name.endswith("tril")
            probe = _sample_matrices(rng, leaf.shape, dtype, is_factor)
            sources += [MatrixSource(index, x) for x in MatrixRole if x.is_factor == is_factor]
        else:
            probe = _sample_vectors(rng, leaf.shape, dtype)
        probes.append(np.asarray(probe, dtype))
    return _add_mixed_probes(probes, sources), sources


def _convert_probes(family: Family, standard_params: PyTree, probes: Sequence[Array]) -> Array:
    """Returns the θ of each probe."""
    params = jax.tree.unflatten(jax.tree.structure(standard_params), probes)
    return jax.vmap(functools.partial(call_from_params, family))(params)


def match_params(
    family: Family, calls: MatrixCalls, standard_params: Mapping[str, PyTree]
) -> dict[int, CallMatch]:
    """Returns the match of each of ``calls`` that has one, by its index.

    Only the names and shapes of ``standard_params`` are read.
    """
    probes, sources = _sample_probes(family, calls, standard_params)
    if not sources:
        return {}

    def compute_operands(probes: Sequence[Array]) -> list[list[Array]]:
        # The last row, at the sum of two θ, shows whether an operand is linear.
        thetas = _convert_probes(family, standard_params, probes)
        return jax.vmap(calls.compute_operands)(jnp.concatenate([thetas, thetas[:1] + thetas[1:2]]))

    all_operands = _evaluate_now(compute_operands, probes)
    with np.errstate(all="ignore"):
        matches = {
            index: match
            for index, operands in enumerate(all_operands)
            for source in sources
            if source.is_scalar == calls.is_elementwise(index)
            and (match := _match_call(operands, probes, source))
        }
    return _require_linear_scalars(matches)


def is_location(
    family: Family,
    calls: MatrixCalls,
    standard_params: Mapping[str, PyTree],
    match: CallMatch,
    compute_weight: Callable[[], Array],
) -> bool:
    """Returns whether the vector μ of ``match`` shifts the observations x.

    That is so if θ·t(x) = w·(‖S⁻¹μ‖² − ‖S⁻¹(μ − x)‖²), where w is the coefficient of ‖S⁻¹μ‖² in ψ.
    ``compute_weight`` returns w, with the shape of the call's result.
    """
    assert match.vector_index is not None
    probes, _ = _sample_probes(family, calls, standard_params)
    loc, dtype = probes[match.vector_index], family.compute_dtype
    if family.sufficient_statistics is None or loc.shape[1:] != family.event_shape:
        return False
    # With the sign opposite to that of μ, the two squares do not cancel.
    x = np.where(loc == 0, 1, loc) * np.random.default_rng(1).uniform(-2, -1, loc.shape).astype(
        dtype
    )

    def compute_products(probes: Sequence[Array]) -> tuple[Array, Array]:
        statistics = jax.vmap(functools.partial(evaluate_statistics, family))(jnp.asarray(x))
        return (_convert_probes(family, standard_params, probes) * statistics).sum(
            -1
        ), compute_weight()

    actual, weights = _evaluate_now(compute_products, probes)
    factors = probes[match.matrix.leaf_index]
    if match.matrix.is_scalar:
        factors, loc, x = factors[..., None, None], loc[..., None], x[..., None]
    roots = _compute_square_roots(factors, match.matrix.role)
    first, second = (
        (np.linalg.solve(roots, y[..., None]) ** 2).sum((-2, -1)) for y in (loc, loc - x)
    )
    expected = (weights * (first - second)).reshape(len(loc), -1).sum(-1)
    return bool(_is_close(actual, expected, dtype)[:-1].all())
