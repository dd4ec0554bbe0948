"""Finds the gamma and beta integrals among the terms of a sum.

For large arguments, the curvatures of log Γ(a) and a log b cancel, as do those of the terms of a
log beta function. The functions of ``ig.special`` that replace them do not.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from infogeo_jax.compiler.expressions import Expression
from infogeo_jax.numerics.special import beta, gamma

# Larger expressions are not compared or flattened, which bounds the time for an unrolled loop.
_MAX_DEPTH = 6
_MAX_TERM_COUNT = 12
_TERM_NAMES = ("lgamma", "mul", "reduce_sum")

# A term of a sum, and its sign.
type _Term = tuple[int, Expression]


def _is_same(x: Expression, y: Expression, depth: int = _MAX_DEPTH) -> bool:
    """Returns whether two expressions, such as two reads of ``theta[0]``, compute one array."""
    if x is y or x.value is y.value:
        return True
    if x.shape != y.shape or x.constant is not None:
        return x.shape == y.shape and x.constant == y.constant
    if depth == 0 or x.name is None or (x.name, x.output_index) != (y.name, y.output_index):
        return False
    return (
        x.params == y.params
        and len(x.operands) == len(y.operands)
        and all(_is_same(a, b, depth - 1) for a, b in zip(x.operands, y.operands, strict=True))
    )


def _flatten_terms(sign: int, x: Expression, depth: int = _MAX_DEPTH) -> list[_Term]:
    signs = {"add": (sign, sign), "sub": (sign, -sign), "neg": (-sign,)}.get(x.name or "")
    if signs is None or depth == 0:
        return [(sign, x)]
    pairs = zip(signs, x.operands, strict=True)
    terms = [term for sign, y in pairs for term in _flatten_terms(sign, y, depth - 1)]
    # Another rewrite may have replaced a sum that has no term of interest.
    return terms if any(y.name in _TERM_NAMES for _, y in terms) else [(sign, x)]


def _match_gamma(terms: Sequence[_Term]) -> Array | None:
    """Matches log Γ(a) − a log b."""
    (sign, first), (other_sign, product) = terms
    if first.name != "lgamma" or product.name != "mul":
        return None
    a = first.operands[0]
    for factor, logarithm in (product.operands, product.operands[::-1]):
        is_negated = factor.name == "neg"
        factor = factor.operands[0] if is_negated else factor
        if logarithm.name == "log" and _is_same(a, factor) and (sign == other_sign) == is_negated:
            b = logarithm.operands[0]
            return sign * gamma.log_gamma_integral_with_poles(
                *jnp.broadcast_arrays(a.value, b.value)
            )
    return None


def _match_beta(terms: Sequence[_Term]) -> Array | None:
    """Matches log Γ(a) + log Γ(b) − log Γ(a + b)."""
    signs, expressions = zip(*terms, strict=True)
    if any(x.name != "lgamma" for x in expressions) or not signs[0] == signs[1] == -signs[2]:
        return None
    a, b, total = (x.operands[0] for x in expressions)
    if total.name != "add" or not all(map(_is_same, (a, b), total.operands)):
        return None
    return signs[0] * beta.log_beta_with_poles(*jnp.broadcast_arrays(a.value, b.value))


def _match_dirichlet(terms: Sequence[_Term]) -> Array | None:
    """Matches Σ log Γ(αᵢ) − log Γ(Σ αᵢ), for a vector α."""
    (sign, first), (other_sign, second) = terms
    alpha, summed = (
        first.match_chain("reduce_sum", "lgamma"),
        second.match_chain("lgamma", "reduce_sum"),
    )
    if alpha is None or summed is None or sign == other_sign or first.shape != ():
        return None
    is_match = len(alpha.shape) == 1 and alpha.shape[0] > 1 and _is_same(alpha, summed)
    return sign * beta.log_multivariate_beta(alpha.value) if is_match else None


_PATTERNS: list[tuple[int, Callable[[Sequence[_Term]], Array | None]]] = [
    (3, _match_beta),
    (2, _match_gamma),
    (2, _match_dirichlet),
]


def combine_gamma_terms(signs: Sequence[int], operands: Sequence[Expression]) -> Array | None:
    """Returns the signed sum of ``operands``, or None if it contains no such integral."""
    terms = [
        term for sign, x in zip(signs, operands, strict=True) for term in _flatten_terms(sign, x)
    ]
    candidates = [i for i, (_, x) in enumerate(terms) if x.is_variable and x.name in _TERM_NAMES]
    if (
        not any(terms[i][1].name == "lgamma" for i in candidates)
        or len(candidates) > _MAX_TERM_COUNT
    ):
        return None
    integrals = []
    used: set[int] = set()
    for term_count, match_terms in _PATTERNS:
        for indices in itertools.permutations(candidates, term_count):
            if (
                used.isdisjoint(indices)
                and (integral := match_terms([terms[i] for i in indices])) is not None
            ):
                integrals.append(integral)
                used.update(indices)
    if not integrals:
        return None
    others = [sign * x.value for i, (sign, x) in enumerate(terms) if i not in used]
    return functools.reduce(jnp.add, [*integrals, *others])
