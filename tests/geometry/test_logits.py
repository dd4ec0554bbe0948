"""The float32 divergences of logits, compared with their definitions in mpmath."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from infogeo_jax._jax.precision import call_with_precision
from infogeo_jax.compiler.logsumexp_form import match_logsumexp
from infogeo_jax.compiler.stable_rewrites import rewrite_log_partition
from tests.exact import assert_close

pytestmark = pytest.mark.optimized
CLASS_COUNT = 20
CATEGORICAL = ig.families.categorical(CLASS_COUNT)
DIVERGENCES = {"kl": ig.kl_divergence, "jensen_shannon": ig.jensen_shannon_divergence}
MIN_FLOAT32 = float(np.finfo(np.float32).min)
# XLA flushes smaller numbers to 0.
MIN_NORMAL = float(np.finfo(np.float32).tiny)


def generate_pairs(seed, size=CLASS_COUNT):
    """Returns float32 logits p and q, with one row for each kind of pair."""
    rng = np.random.default_rng(seed)
    normal = functools.partial(rng.normal, size=size)
    first, odd = np.arange(size) == 0, np.arange(size) % 2 == 1
    pairs = []
    for scale in (1e-3, 1, 5, 30, 200):
        for step in (1e-6, 1e-3, 0.3, 1, 3, 100):
            pairs.append((p := scale * normal(), p + step * normal()))
    for gap in (15, 40, 70, 85):
        for step in (1e-4, 0.1, 2):
            pairs.append((p := normal() + gap * first, p + step * normal()))
        pairs.append((normal() + gap * first, normal() + gap * first[::-1]))
        pairs.append((normal() + gap * first, normal()))
        pairs.append((normal(), normal() + gap * first))
        pairs.append((normal() + gap * odd, normal() + gap * ~odd))
    for offset in (0.7, 100, 511, -600, 1e4, -1e6, -1e9):
        p = 3 * normal()
        pairs += [(p, p + offset), (p + offset, p + 1e-3 * normal()), (p - offset, p + offset)]
    for mask in (-np.inf, -1e9, MIN_FLOAT32):
        for step in (1e-5, 1):
            p = 3 * normal()
            q = p + step * normal()
            masked_p, masked_q = np.where(odd, mask, p), np.where(odd, mask, q)
            pairs += [(masked_p, masked_q), (masked_p, q), (p, masked_q)]
            pairs += [(np.where(odd, -1e9, p), masked_q), (np.where(odd, p - 110, p), masked_q)]
            pairs += [(masked_p + 70 * first, masked_q + 70 * first)]
            pairs += [(masked_p, np.where(odd, q, mask)), (np.where(first, 0, mask), q)]
    for step in (1e-6, 0.5, 1.1, 8):
        p = 0.1 * normal()
        pairs += [(p, p + step * first), (p + step * first, p + 2e-3 * odd)]
    pairs += [(np.full(size, MIN_FLOAT32), normal()), (normal() + 3e38, normal() - 3e38)]
    return np.array(pairs, np.float32).swapaxes(0, 1)


def compute_exact(p, q, counts, weight=None, temperature=1):
    """Returns the KL or Jensen–Shannon divergence of one pair, and its gradients in p and q.

    Class i is repeated ``counts[i]`` times. Without a ``weight``, the divergence is the KL.
    """

    def normalize_logits(logits):
        logits = np.array([(mp.mpf(float(x)) - float(max(logits))) / temperature for x in logits])
        logs = logits - mp.log(counts @ [mp.exp(x) if x > -1e4 else 0 for x in logits])
        return logs, np.array([mp.exp(x) if x > -1e4 else mp.mpf(0) for x in logs])

    def compute_kl_and_gradient(probabilities, logs, other_logs):
        terms = np.array(
            [
                x * (a - b) if x else 0
                for x, a, b in zip(probabilities, logs, other_logs, strict=True)
            ]
        )
        kl = counts @ terms
        return kl, (terms - probabilities * kl) / temperature

    with mp.workdps(150):
        counts = np.array([int(count) for count in counts], object)
        (log_p, prob_p), (log_q, prob_q) = normalize_logits(p), normalize_logits(q)
        if weight is None:
            value, p_gradient = compute_kl_and_gradient(prob_p, log_p, log_q)
            q_gradient = np.where(q == -np.inf, 0, prob_q - prob_p) / temperature
        else:
            weight = mp.mpf(float(weight))
            log_m = [mp.log(x) for x in prob_p * weight + prob_q * (1 - weight)]
            kl_p, p_gradient = compute_kl_and_gradient(prob_p, log_p, log_m)
            kl_q, q_gradient = compute_kl_and_gradient(prob_q, log_q, log_m)
            value = weight * kl_p + (1 - weight) * kl_q
            p_gradient, q_gradient = p_gradient * weight, q_gradient * (1 - weight)
        return [np.array(x, float).reshape(-1) for x in (value, p_gradient, q_gradient)]


@functools.partial(jax.jit, static_argnums=0)
def compute_with_gradients(divergence, family, p, q, *args):
    value, pull_back = jax.vjp(lambda p, q: divergence(family, p, q, *args), p, q)
    return value, *pull_back(jnp.ones_like(value))


def measure_errors(divergence, family, p, q, counts=1, weights=None, temperature=1):
    """Returns the errors of the value and both gradients, relative to each row's largest entry."""
    counts = np.broadcast_to(counts, p.shape[1])
    args = () if weights is None else (weights,)
    repeated = (np.repeat(x, counts, 1) for x in (p, q))
    value, *gradients = compute_with_gradients(divergence, family, *repeated, *args)
    results = [
        np.asarray(value)[:, None],
        *(np.asarray(x)[:, counts.cumsum() - 1] for x in gradients),
    ]
    errors = np.zeros((len(p), 3))
    for row in range(len(p)):
        weight = None if weights is None else weights[row]
        expected = compute_exact(p[row], q[row], counts, weight, temperature)
        if np.isinf(expected[0]):
            assert value[row] == np.inf
            expected[0] = expected[1] = None
        for column, (actual, exact) in enumerate(zip(results, expected, strict=True)):
            if exact is not None:
                error = np.maximum(abs(actual[row] - exact).max() - 2 * MIN_NORMAL, 0)
                errors[row, column] = error / max(abs(exact).max(), MIN_NORMAL)
    return errors


def generate_weights(row_count, seed):
    weights = [0.5, 0.5, 0.1, 0.9, 1e-3, 1e-7, 1e-20, 1 - 2**-24]
    return np.random.default_rng(seed).choice(np.float32(weights), row_count)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_values_and_gradients(name):
    p, q = generate_pairs(0)
    weights = generate_weights(len(p), 0) if name == "jensen_shannon" else None
    assert measure_errors(DIVERGENCES[name], CATEGORICAL, p, q, weights=weights).max() < 2e-6


@pytest.mark.thorough
@pytest.mark.parametrize("name", DIVERGENCES)
def test_long_sums_of_equal_terms(name):
    """Repeated classes have equal rounding errors, which add up and do not average out."""
    p, q = generate_pairs(1)
    counts = np.array([1, *[2791] * (CLASS_COUNT - 2), 1])
    weights = generate_weights(len(p), 1) if name == "jensen_shannon" else None
    family = ig.families.categorical(counts.sum())
    assert measure_errors(DIVERGENCES[name], family, p, q, counts, weights).max() < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "temperature"), [(2, 1), (4, 1), (CLASS_COUNT, 2.7)])
def test_short_vectors_and_temperature(size, temperature):
    family = ig.Family(
        lambda t: jax.nn.logsumexp(t / temperature), np.zeros(size), boundary=(0, np.inf)
    )
    p, q = generate_pairs(2, size)
    assert measure_errors(ig.kl_divergence, family, p, q, temperature=temperature).max() < 2e-6


@pytest.mark.parametrize("name", DIVERGENCES)
def test_equal_points_and_invalid_rows(name):
    p, q = generate_pairs(0)
    args = (generate_weights(len(p), 0),) if name == "jensen_shannon" else ()
    compute = functools.partial(compute_with_gradients, DIVERGENCES[name], CATEGORICAL)
    for result in compute(p, p, *args):
        np.testing.assert_array_equal(result, 0)
    expected = compute(p, q, *args)
    p[0, 3], p[1, 3], p[2], q[3, 0], q[4, 0], q[5] = [np.nan, np.inf, -np.inf] * 2
    for result, expected_result in zip(compute(p, q, *args), expected, strict=True):
        assert np.isnan(result[:6]).all()
        np.testing.assert_array_equal(result[6:], expected_result[6:])


@pytest.mark.parametrize("name", DIVERGENCES)
def test_discarded_rows_leave_shared_gradient_finite(name):
    rng = np.random.default_rng(0)
    p, q = rng.normal(size=CLASS_COUNT).astype("f"), rng.normal(size=(3, CLASS_COUNT)).astype("f")
    q[1, 0], q[2, 0] = np.nan, -np.inf

    def compute_loss(p, q):
        return DIVERGENCES[name](CATEGORICAL, p, q)[0]

    p_gradient, q_gradient = jax.jit(jax.grad(compute_loss, (0, 1)))(p, q)
    weight = 0.5 if name == "jensen_shannon" else None
    _, expected_p, expected_q = compute_exact(p, q[0], np.ones(CLASS_COUNT), weight)
    assert_close(p_gradient, expected_p)
    assert_close(q_gradient, np.outer([1, 0, 0], expected_q))


def test_jensen_shannon_at_the_limits_of_the_weight():
    p, q = generate_pairs(0)
    weights = np.resize(np.float32([0, 1, -0.1, 1.1, np.nan]), len(p))
    results = compute_with_gradients(ig.jensen_shannon_divergence, CATEGORICAL, p, q, weights)
    is_valid = (weights == 0) | (weights == 1)
    for result in results:
        np.testing.assert_array_equal(result[is_valid], 0)
        assert np.isnan(result[~is_valid]).all()


@pytest.mark.thorough
def test_jensen_shannon_derivative_in_the_weight():
    p, q = generate_pairs(0)[:, [6, 7, 9, 22, 31, 79, 81, 85]]
    weights = np.float32([0.5, 0.5, 0.3, 0.5, 0.9, 0.5, 0.2, 0.7])
    actual = jax.grad(lambda w: ig.jensen_shannon_divergence(CATEGORICAL, p, q, w).sum())(weights)
    for row, weight in enumerate(weights):
        # The divergence in the mpmath reference is rounded to float64, so the step is large.
        values = [
            compute_exact(p[row], q[row], np.ones(CLASS_COUNT), float(weight) + step)[0][0]
            for step in (-1e-4, 1e-4)
        ]
        np.testing.assert_allclose(actual[row], (values[1] - values[0]) / 2e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ["kl", pytest.param("jensen_shannon", marks=pytest.mark.thorough)])
def test_second_derivatives(name):
    """The reference is a central difference of the exact gradients."""
    p, q = generate_pairs(0)[:, [7, 9, 16, 31, 38, 79, 88]]
    direction = np.random.default_rng(0).integers(-2, 3, (2, CLASS_COUNT)).astype("f")

    def multiply_hessian(p, q):
        gradient = jax.grad(functools.partial(DIVERGENCES[name], CATEGORICAL), (0, 1))
        return jnp.concatenate(jax.jvp(gradient, (p, q), tuple(direction))[1])

    def compute_exact_gradients(p, q, step):
        weight = 0.5 if name == "jensen_shannon" else None
        p, q = np.stack([p, q]).astype(float) + step * direction
        return np.concatenate(compute_exact(p, q, np.ones(CLASS_COUNT), weight)[1:])

    expected = [
        (compute_exact_gradients(*pair, 2**-14) - compute_exact_gradients(*pair, -(2**-14))) * 2**13
        for pair in zip(p, q, strict=True)
    ]
    assert_close(jax.jit(jax.vmap(multiply_hessian))(p, q), expected)


def _subtract_maximum_first(t):
    maximum = t.max()
    return jnp.log(jnp.exp(t - maximum).mean()) + maximum


@pytest.mark.parametrize(
    ("log_partition", "expected"),
    [
        (ig.special.logsumexp, (1, 1)),
        (jax.nn.logsumexp, (1, 1)),
        (lambda t: jnp.log(jnp.exp(t).sum()), (1, 1)),
        (_subtract_maximum_first, (1, 1)),
        (lambda t: jax.nn.logsumexp(t, -1, keepdims=True)[0], (1, 1)),
        (lambda t: (3 + 8 * jax.nn.logsumexp(t / 4 * 2)) / 2 - 1, (4, 2)),
        (lambda t: 1 - -2 * jax.nn.logsumexp(t), (2, 1)),
        (ig.families.multinomial(6, 5).log_partition, (5, 1)),
        (lambda t: jax.nn.logsumexp(t[1:]), None),
        (lambda t: jax.nn.logsumexp(t[::-1]), None),
        (lambda t: jax.nn.logsumexp(t + jnp.arange(6)), None),
        (lambda t: jax.nn.logsumexp(t * jnp.arange(6)), None),
        (lambda t: jax.nn.logsumexp(t - t[0]), None),
        (lambda t: jax.nn.logsumexp(t) + t @ t, None),
        (lambda t: jax.nn.logsumexp(t) ** 2, None),
        (lambda t: jax.nn.logsumexp(t) + jax.nn.logsumexp(-t), None),
        (lambda t: jax.nn.logsumexp(t.reshape(2, 3), 1).sum(), None),
        (lambda t: jnp.log1p(jnp.exp(t).sum()), None),
    ],
)
def test_recognition_of_logsumexp(log_partition, expected):
    def get_parameters(reference):
        form = match_logsumexp(rewrite_log_partition(log_partition, reference), reference)
        return form and (jnp.float32(form.scale), jnp.float32(form.temperature))

    assert call_with_precision(get_parameters, np.zeros(6, "f"), dtype="float32") == expected


def test_learned_scale_and_forbidden_masks():
    p, q = generate_pairs(0)[:, [9, 9]]
    q[1, 0] = -np.inf

    def compute_kls(scale):
        family = ig.Family(lambda t: scale * jax.nn.logsumexp(t), np.zeros(CLASS_COUNT))
        return ig.kl_divergence(family, p, q)

    (expected,), *_ = compute_exact(p[0], q[0], np.ones(CLASS_COUNT))
    value, tangent = jax.jit(lambda scale: jax.jvp(compute_kls, (scale,), (1.0,)))(3.0)
    np.testing.assert_allclose(value, [3 * expected, np.nan], rtol=1e-5)
    np.testing.assert_allclose(tangent, [expected, np.nan], rtol=1e-5)


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16", "float64", "int32"])
def test_dtype_of_the_logits_is_not_rounded(dtype_name):
    rng = np.random.default_rng(0)
    offset = 2**30 if dtype_name in ("float64", "int32") else 0
    p, q = (offset + 3 * rng.normal(size=(2, CLASS_COUNT))).astype(jnp.dtype(dtype_name))
    (expected,), *_ = compute_exact(p.astype(float), q.astype(float), np.ones(CLASS_COUNT))
    assert_close(ig.kl_divergence(CATEGORICAL, p, q), expected)


def test_gradient_at_a_dominant_class_whose_probability_is_unchanged():
    """The other classes are permuted, so their entries of Q − P sum to 0."""
    rng = np.random.default_rng(0)
    p = rng.random((3, 2**17), np.float32)
    q = rng.permuted(p, axis=1)
    p, q = (np.insert(x, 0, [30, 14, 0], axis=1) for x in (p, q))
    *_, actual = compute_with_gradients(ig.kl_divergence, ig.families.categorical(p.shape[1]), p, q)
    p_terms, q_terms = np.exp(p.astype(float)), np.exp(q.astype(float))
    assert_close(actual, (q_terms - p_terms) / p_terms.sum(1, keepdims=True))


def test_chunks_of_several_batch_axes():
    """p has the full batch, and q broadcasts along its first two axes."""
    rng = np.random.default_rng(0)
    p, q = rng.normal(size=(2, 29, 2, 5000)).astype("f"), rng.normal(size=(2, 5000)).astype("f")
    value, _, q_gradient = compute_with_gradients(
        ig.kl_divergence, ig.families.categorical(5000), p, q
    )
    prob_p, prob_q = (special.softmax(x.astype(float), -1) for x in (p, q))
    assert_close(value, special.rel_entr(prob_p, prob_q).sum(-1))
    assert_close(q_gradient, (prob_q - prob_p).sum((0, 1)))


def test_gradient_of_shared_bfloat16_logits():
    p, q = jnp.asarray(np.random.default_rng(0).normal(size=(2, 1000)), jnp.bfloat16)
    rows, family = jnp.tile(q, (32768, 1)), ig.families.categorical(1000)
    actual = jax.grad(lambda p: ig.kl_divergence(family, rows, p).mean())(p)
    expected = special.softmax(np.asarray(p, float)) - special.softmax(np.asarray(q, float))
    assert_close(actual, expected, 0.005)


@pytest.mark.parametrize(
    ("name", "shape", "dtype_name", "argnum"),
    [
        ("kl", (4096, 32_000), "bfloat16", 1),
        pytest.param("kl", (4093, 32_000), "float32", 0, marks=pytest.mark.thorough),
        pytest.param("kl", (1, 4096, 32_000), "bfloat16", 1, marks=pytest.mark.thorough),
        pytest.param("kl", (2, 2048, 32_000), "bfloat16", 1, marks=pytest.mark.thorough),
        pytest.param("jensen_shannon", (4096, 32_000), "bfloat16", 1, marks=pytest.mark.thorough),
    ],
)
def test_gradient_needs_no_temporary_of_the_input_size(name, shape, dtype_name, argnum):
    family, logits = ig.families.categorical(shape[-1]), jax.ShapeDtypeStruct(shape, dtype_name)
    loss = jax.value_and_grad(lambda p, q: DIVERGENCES[name](family, p, q).mean(), argnum)
    memory = jax.jit(loss).lower(logits, logits).compile().memory_analysis()
    assert memory.temp_size_in_bytes < logits.size * logits.dtype.itemsize / 4
