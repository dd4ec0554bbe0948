"""Divergences and entropies of points whose ``Params`` hold a scale, a matrix or its factor.

Forming a precision matrix squares the condition number of a factor, and ψ would only factorize it
again. Here ψ is split as g(θ, y), and the results y of ``logdet`` and ``inverse_quadratic``, or
of their scalar forms, are expanded from the factors themselves. Validation uses the factors too, so
XLA removes every entry of θ that only those calls read.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.closures import depends_on_argument
from infogeo_jax._jax.encoding import decode_array
from infogeo_jax._jax.masked_autodiff import replace_value, substitute_invalid_primal
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.matrix_calls import MatrixCalls
from infogeo_jax.compiler.remainders.expansion import Expansion, MissingRuleError
from infogeo_jax.compiler.remainders.factors import FactoredMatrix, FactoredScalars
from infogeo_jax.compiler.remainders.interpreter import expand_branches, expand_function
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.points import call_from_params
from infogeo_jax.geometry.factor_matching import (
    CallMatch,
    MatrixRole,
    MatrixSource,
    is_location,
    match_params,
)
from infogeo_jax.numerics import linalg
from infogeo_jax.numerics.reductions import sum_vector

type _Factored = FactoredMatrix | FactoredScalars


def _map_copies(
    function: Callable[..., PyTree], source: MatrixSource, matrix: Array
) -> Callable[..., PyTree]:
    """Maps ``function`` over the leading axes of ``matrix``, which ψ has for independent copies."""
    for _ in range(0 if source.is_scalar else matrix.ndim - 2):
        function = jax.vmap(function)
    return function


def _validate_entries(source: MatrixSource, matrix: Array) -> Array:
    """Returns for each entry of ``matrix`` whether ``source`` may have it."""
    is_valid = jnp.isfinite(matrix)
    if not source.is_strict:
        return is_valid
    if source.role.is_factor:
        return jnp.where(np.tri(len(matrix), dtype=bool), is_valid, matrix == 0)
    return is_valid & linalg.is_symmetric(matrix)


def _compute_factor(role: MatrixRole, matrix: Array) -> Array:
    """Returns S for one ``matrix``. It has NaNs if a symmetric one is not positive definite."""
    match role:
        case MatrixRole.COVARIANCE_FACTOR:
            return matrix
        case MatrixRole.PRECISION_FACTOR:
            identity = jnp.eye(len(matrix), dtype=matrix.dtype)
            return jnp.linalg.qr(linalg.Cholesky.from_factor(matrix).whiten(identity), "r").T
        case MatrixRole.COVARIANCE:
            return linalg.Cholesky.factorize((matrix + matrix.T) / 2).to_matrix()
        case MatrixRole.PRECISION:
            return linalg.factorize_inverse((matrix + matrix.T) / 2)


def _add_terms(a: Array, b: Array) -> Array:
    """Adds two arrays of terms, elementwise if possible, because a reduction costs more."""
    return a + b if a.shape == b.shape else a.sum() + b.sum()


class _Point(NamedTuple):
    """A point in the coordinates of the split ψ. For an invalid one, the results are NaN.

    Attributes:
        theta: θ, or the reference if g does not read it.
        operands: The operands of each group of calls.
    """

    theta: Array
    operands: list[_Factored]


@dataclasses.dataclass(frozen=True)
class _SplitPotential:
    """ψ as g(θ, y), where y holds the results of the matched calls.

    Attributes:
        family: The exponential family.
        calls: The matrix functions in its ψ.
        matches: The match of each replaced call, by its index.
    """

    family: Family
    calls: MatrixCalls
    matches: Mapping[int, CallMatch]

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """The indices of the calls that share each matrix."""
        sources = dict.fromkeys(match.matrix for match in self.matches.values())
        return [[i for i, x in self.matches.items() if x.matrix == source] for source in sources]

    @functools.cached_property
    def zero_results(self) -> dict[int, Array]:
        dtype = self.family.compute_dtype
        return {i: jnp.zeros(self.calls.get_result_shape(i), dtype) for i in self.matches}

    @functools.cached_property
    def reads_theta(self) -> bool:
        return depends_on_argument(self.evaluate_at_zero, self.family.reference)

    def evaluate_at_zero(self, theta: Array) -> Array:
        """Evaluates g(θ, 0), which is finite exactly if g is finite for every finite y."""
        return self.calls.evaluate_with_results(theta, self.zero_results)

    def compute_weights(self) -> dict[int, Array]:
        """Computes the coefficient of each result in a g that does not read θ."""
        evaluate = functools.partial(self.calls.evaluate_with_results, self.family.reference)
        return jax.grad(evaluate)(jax.tree.map(jnp.zeros_like, self.zero_results))

    def is_supported(self) -> bool:
        """Returns whether g is affine in y, has a rule for each primitive and has no branches."""
        flags = []

        def inspect_expansions(theta: Array, results: PyTree) -> None:
            results = jax.tree.map(lambda y: Expansion.from_pair(y, y), results)
            evaluate = self.calls.evaluate_with_results
            flags.append(expand_function(evaluate, theta, results).remainder is None)
            if self.reads_theta:
                branches = expand_branches(evaluate, Expansion.from_pair(theta, theta), results)
                flags.append(branches.is_continued is None)

        try:
            jax.eval_shape(inspect_expansions, self.family.reference, self.zero_results)
        except MissingRuleError:
            return False
        return all(flags)

    def is_compatible(self, matches: Mapping[int, CallMatch]) -> bool:
        """Returns whether other parameters give the same calls, with the same constants."""

        def get_constants(match: CallMatch) -> list[float]:
            return [match.matrix_scale, match.vector_scale, match.power]

        return matches.keys() >= self.matches.keys() and all(
            matches[index].matrix == matches[group[0]].matrix
            and np.allclose(
                get_constants(matches[index]), get_constants(self.matches[index]), atol=0
            )
            for group in self.groups
            for index in group
        )

    def read_params(
        self, standard_params: PyTree, matches: Mapping[int, CallMatch], is_valid: Array | None
    ) -> _Point:
        """Takes the operands from the parameters of a point.

        If ``is_valid`` is None, this validates them. Otherwise it substitutes a valid point for the
        derivatives unless ``is_valid``.
        """
        family = self.family
        leaves, structure = jax.tree.flatten(standard_params)
        sources = [matches[group[0]].matrix for group in self.groups]
        matrix_indices = {source.leaf_index for source in sources if not source.is_scalar}

        def substitute_leaf(index: int, is_valid: Array) -> Array:
            leaf = leaves[index]
            substitute = np.eye(leaf.shape[-1]) if index in matrix_indices else np.ones(())
            substitute = np.broadcast_to(substitute.astype(leaf.dtype), leaf.shape)
            return substitute_invalid_primal(leaf, is_valid, jnp.asarray(substitute))

        if is_valid is not None:
            leaves = [substitute_leaf(index, is_valid) for index in range(len(leaves))]
        theta = family.reference
        if self.reads_theta:
            theta = call_from_params(family, jax.tree.unflatten(structure, leaves))
            if is_valid is not None:
                theta = substitute_invalid_primal(theta, is_valid, family.reference)
        operands: list[_Factored] = []
        for group, source in zip(self.groups, sources, strict=True):
            matrix = leaves[source.leaf_index]
            vector_indices = [matches[index].vector_index for index in group]
            solutions = [leaves[index] for index in vector_indices if index is not None]
            if source.is_scalar:
                factor = matrix if source.is_strict else jnp.abs(matrix)
                operands.append(FactoredScalars(factor, solutions))
                continue
            factorize = _map_copies(functools.partial(_compute_factor, source.role), source, matrix)
            validate = _map_copies(functools.partial(_validate_entries, source), source, matrix)
            is_valid_entry = validate(matrix) if is_valid is None else None
            operands.append(FactoredMatrix(factorize(matrix), solutions, is_valid_entry))
        return _Point(theta, operands)

    def read_theta(self, theta: Array, is_valid: Array | None) -> _Point:
        """Factorizes the operands at ``theta``. ``is_valid`` is as for ``read_params``."""
        if is_valid is None:
            theta = jnp.where(domain.is_in_domain(self.family, theta), theta, np.nan)
        else:
            theta = substitute_invalid_primal(theta, is_valid, self.family.reference)
        arrays = self.calls.compute_operands(theta)
        operands: list[_Factored] = []
        for group in self.groups:
            quadratics = [index for index in group if self.matches[index].vector_index is not None]
            vectors = [arrays[index][0] / self.matches[index].vector_scale for index in quadratics]
            # The operand of a scalar logarithm may be another power of A.
            first = (quadratics or group)[0]
            source, matrix = self.matches[first].matrix, arrays[first][-1]
            matrix /= self.matches[first].matrix_scale
            if source.is_scalar:
                operands.append(FactoredScalars(matrix**-0.5, [x / matrix for x in vectors]))
                continue
            solve = _map_copies(linalg.solve_positive_definite, source, matrix)
            factor = _map_copies(linalg.factorize_inverse, source, matrix)(matrix)
            operands.append(FactoredMatrix(factor, [solve(matrix, x) for x in vectors]))
        return _Point(theta, operands)

    def _map_method(self, name: str, group: Sequence[int], *operands: _Factored) -> PyTree:
        """Calls the method ``name`` of the first of ``operands`` for each copy."""
        method = getattr(type(operands[0]), name)
        return _map_copies(method, self.matches[group[0]].matrix, operands[0].factor)(*operands)

    def _get_size(self, index: int) -> int:
        return 1 if self.calls.is_elementwise(index) else self.calls.get_matrix_shape(index)[-1]

    def compute_kl(self, p: _Point, q: _Point) -> Array:
        """Computes the remainder of g(θ, y) from p to q."""
        results = {}
        for group, start, end in zip(self.groups, p.operands, q.operands, strict=True):
            logdet, quadratics = self._map_method("expand_to", group, start, end)
            for index in group:
                match = self.matches[index]
                if match.vector_index is None:
                    y = jax.tree.map(functools.partial(jnp.multiply, match.power), logdet)
                    offset = self._get_size(index) * math.log(match.matrix_scale)
                    y = y._replace(start=y.start + offset, end=y.end + offset)
                else:
                    scale = match.quadratic_scale
                    y = jax.tree.map(functools.partial(jnp.multiply, scale), quadratics.pop(0))
                results[index] = y._replace(magnitude=jnp.abs(y.magnitude))
        if not self.reads_theta:
            # The coefficients of g are constants, so the sum stays in the dtype of the factors.
            weights = self.compute_weights()
            terms = (y.remainder * weights[i].astype(y.start.dtype) for i, y in results.items())
            return sum_vector(functools.reduce(_add_terms, terms).ravel())
        theta = Expansion.from_pair(p.theta, q.theta)
        value, _ = expand_function(self.calls.evaluate_with_results, theta, results).get_remainder()
        # The terms of g have both signs, and only its own values show whether θ is in its domain.
        is_in_domain = jnp.isfinite(self.evaluate_at_zero(p.theta) + self.evaluate_at_zero(q.theta))
        return replace_value(value, jnp.where(is_in_domain, jnp.maximum(value, 0), np.nan))

    def _compute_results(self, point: _Point) -> dict[int, Array]:
        """Computes y. It is NaN if an operand is not finite."""
        results = {}
        for group, operands in zip(self.groups, point.operands, strict=True):
            logdet = self._map_method("compute_logdet", group, operands)
            quadratics = self._map_method("compute_quadratics", group, operands)
            flags = [jnp.isfinite(x).all() for x in jax.tree.leaves((logdet, operands))]
            logdet = jnp.where(functools.reduce(jnp.logical_and, flags), logdet, np.nan)
            for index in group:
                if (match := self.matches[index]).vector_index is None:
                    offset = self._get_size(index) * math.log(match.matrix_scale)
                    results[index] = match.power * logdet + offset
                else:
                    results[index] = match.quadratic_scale * quadratics.pop(0)
        return results

    def compute_entropy(self, point: _Point) -> Array:
        """Computes ψ − θ·∇ψ, for a g that does not read θ.

        Along θ, log det A has the derivative n, and vᵀ A⁻¹ v has itself as its derivative.
        """
        results = self._compute_results(point)
        for index, match in self.matches.items():
            if match.vector_index is None:
                results[index] -= match.power * self._get_size(index)
            else:
                results[index] = self.zero_results[index]
        return self.calls.evaluate_with_results(point.theta, results)

    def compute_log_density(self, x: Array, point: _Point) -> Array:
        """Computes −ψ at the member with μ − x in place of μ, for a μ that ``is_location``."""
        (operands,) = point.operands
        shifted = operands._replace(solutions=[operands.solutions[0] - x])
        results = self._compute_results(_Point(point.theta, [shifted]))
        return -self.calls.evaluate_with_results(point.theta, results)


@dataclasses.dataclass(frozen=True)
class FactoredPoints:
    """The points of one batch element of a call, some of which have factors.

    The results and their derivatives are NaN for invalid points.

    Attributes:
        potential: The split ψ.
        matches: The matches of each ``Params`` argument that is compatible with it, by name.
        call: The call context, without the validity that θ has.
    """

    potential: _SplitPotential
    matches: Mapping[str, Mapping[int, CallMatch]]
    call: CallContext

    @classmethod
    def from_call(cls, family: Family, call: CallContext) -> Self | None:
        """Returns None unless a ``Params`` argument gives the operands of a matrix function."""
        if not call.params or family.boundary is not None:
            return None
        calls = MatrixCalls.from_psi(family.log_partition)
        examples = {jax.tree.structure(params): params for params in call.params.values()}
        found = {key: match_params(family, calls, params) for key, params in examples.items()}
        potential = _SplitPotential(family, calls, max(found.values(), key=len))
        if not potential.matches or not potential.is_supported():
            return None
        matches = {name: found[jax.tree.structure(x)] for name, x in call.params.items()}
        matches = {name: x for name, x in matches.items() if potential.is_compatible(x)}
        return cls(potential, matches, dataclasses.replace(call, is_valid=jnp.asarray(True)))

    def _read_point(self, name: str, is_valid: Array | None, dtype: DTypeLike) -> _Point:
        if name not in self.matches:
            theta = decode_array(self.call.arguments[name], dtype)
            return self.potential.read_theta(theta, is_valid)
        standard_params = jax.tree.map(lambda x: x.astype(dtype), self.call.params[name])
        return self.potential.read_params(standard_params, self.matches[name], is_valid)

    def _evaluate(
        self, function: Callable[..., Array], names: Sequence[str], allow_float32: bool = False
    ) -> Array:
        """Calls ``function`` on the points ``names``, for its value and again for derivatives."""
        dtype = self.potential.family.compute_dtype
        points = [self._read_point(x, None, np.float32 if allow_float32 else dtype) for x in names]
        value = function(*lax.stop_gradient(points))
        # The backward pass reads the saved value, and so does not compute it again.
        is_valid = ~jnp.isnan(save_residuals(value.astype(np.float32)))
        substituted = function(*(self._read_point(name, is_valid, dtype) for name in names))
        result = replace_value(substituted.astype(value.dtype), value)
        return self.call.mask_derivative(result, is_valid)

    def _is_float32_accurate(self, names: Sequence[str]) -> bool:
        """Returns whether the KL of ``names`` needs only float32 arithmetic.

        For scalar factors it is a sum of nonnegative terms, each a function of the difference of
        two inputs. If those are exact in float32, each term has an error of a few roundings.
        """
        return (
            self.call.dtype == np.float32
            and not self.potential.reads_theta
            and all(match.matrix.is_scalar for match in self.potential.matches.values())
            and self.matches.keys() >= set(names)
            and all(
                jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
                for key, x in self.call.arguments.items()
                if key not in names
            )
        )

    def compute_kl(self, *names: str) -> Array:
        """Computes KL(p‖q) for the two arguments with these names."""
        return self._evaluate(self.potential.compute_kl, names, self._is_float32_accurate(names))

    @property
    def has_entropy(self) -> bool:
        """Whether ψ is an affine function of y alone, and the base measure is 1."""
        return not self.potential.reads_theta and self.potential.family.log_base_measure is None

    def compute_entropy(self, name: str) -> Array:
        """Computes the entropy of the argument ``name``, if ``has_entropy``."""
        return self._evaluate(self.potential.compute_entropy, [name])

    def compute_cross_entropy(self, *names: str) -> Array:
        """Computes the cross-entropy of the two arguments with these names, if ``has_entropy``."""
        potential = self.potential
        return self._evaluate(
            lambda p, q: potential.compute_entropy(p) + potential.compute_kl(p, q), names
        )

    def compute_log_prob(self, name: str, x: Array) -> Array | None:
        """Computes the log density at ``x``, for a family without a ``support``.

        Returns None unless a parameter of the argument ``name`` is the location of ``x``.
        """
        potential, family = self.potential, self.potential.family
        quadratics = [
            item for item in potential.matches.items() if item[1].vector_index is not None
        ]
        if not self.has_entropy or len(potential.groups) != 1 or len(quadratics) != 1:
            return None
        ((index, match),) = quadratics

        def compute_weight() -> Array:
            return match.quadratic_scale * potential.compute_weights()[index]

        if not is_location(family, potential.calls, self.call.params[name], match, compute_weight):
            return None
        is_finite = jnp.isfinite(x).all()
        compute = functools.partial(potential.compute_log_density, jnp.where(is_finite, x, 0))
        value = self._evaluate(compute, [name])
        value = jnp.where(is_finite | jnp.isnan(value), value, -np.inf)
        return self.call.mask_result(value, ~jnp.isnan(x).any())
