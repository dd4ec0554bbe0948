"""Points that are given by a Cholesky factor or another matrix, which is never rounded into θ."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy.linalg import cho_solve

import infogeo_jax as ig
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.geometry.factored import FactoredPoints
from tests.exact import assert_close, to_mpf

families = ig.families
MVN = families.multivariate_normal(2)


def sample_factors(rng, size, condition, count):
    """Samples factors with the given condition number, which no scaling of rows removes."""
    rotations = np.linalg.qr(rng.normal(size=(count, size, size)))[0]
    return np.linalg.qr(np.geomspace(1, 1 / condition, size)[:, None] * rotations, "r").mT


def sample_pairs(size, condition, dtype):
    """Samples pairs from equal to far, with means far from the origin and signs on the diagonal."""
    rng = np.random.default_rng(size)
    steps = np.array([0, 1e-5, 1e-2, 1, 1, 1, 3])[:, None, None]
    ratios = np.array([1, 1, 1, 1, 1e-9, 1e9, -1])[:, None, None]
    tril = sample_factors(rng, size, condition, len(steps))
    noise = steps * rng.normal(size=tril.shape)
    other_tril = ratios * tril @ (np.tril(noise, -1) + np.eye(size) * np.exp(noise))
    loc = 10 * rng.normal(size=(len(steps), size))
    other_loc = loc + (tril @ (steps * rng.normal(size=(*loc.shape, 1))))[..., 0]
    pairs = (loc, tril), (other_loc, other_tril)
    return [ig.Params(loc=x.astype(dtype), scale_tril=y.astype(dtype)) for x, y in pairs]


def compute_exact_kl(p_loc, p_tril, q_loc, q_tril):
    """Returns the KL, and its gradients in p and q, each with ``loc`` before ``scale_tril``."""
    p_loc, p_tril, q_loc, q_tril = map(to_mpf, (p_loc, p_tril, q_loc, q_tril))
    inverse = np.array((mp.matrix(q_tril.tolist()) ** -1).tolist())
    ratio, step = inverse @ p_tril, inverse @ (p_loc - q_loc)
    log_ratio = sum(mp.log(abs(x)) for x in np.diag(ratio))
    kl = ((ratio**2).sum() + step @ step - len(step)) / 2 - log_ratio
    p_gradient = np.tril(inverse.T @ ratio - np.diag(1 / np.diag(p_tril)))
    q_gradient = np.tril(inverse.T - inverse.T @ (ratio @ ratio.T + np.outer(step, step)))
    return kl, np.append(inverse.T @ step, p_gradient), np.append(-inverse.T @ step, q_gradient)


def compute_own_psi(size, theta):
    """Computes ψ of a normal whose θ is Λμ and all entries of −Λ/2, in other multiples."""
    matrix = -theta[size:].reshape(size, size)
    return (
        ig.special.inverse_quadratic(theta[:size] / 2, matrix) - ig.special.logdet(6 * matrix) / 2
    )


def convert_own_params(loc, scale_tril, jitter=0.0):
    precision = cho_solve((scale_tril, True), jnp.eye(len(loc))) + jitter * jnp.eye(len(loc))
    return jnp.append(precision @ loc, -precision / 2)


def build_own_family(size, from_params=convert_own_params):
    return ig.Family(
        functools.partial(compute_own_psi, size),
        np.append(np.zeros(size), -np.eye(size) / 2),
        from_params=from_params,
        param_shapes={"loc": (size,), "scale_tril": (size, size)},
        check_reference=False,
    )


@pytest.mark.parametrize(
    ("family", "size", "dtype"),
    [
        (MVN, 2, "float32"),
        (families.multivariate_normal(5), 5, "float64"),
        (build_own_family(5), 5, "float32"),
    ],
    indirect=["dtype"],
)
def test_ill_conditioned_factors(family, size, dtype):
    p, q = sample_pairs(size, 1e7, dtype)
    values, pull_back = jax.vjp(functools.partial(ig.kl_divergence, family), p, q)
    gradients = [
        np.c_[x["loc"], x["scale_tril"].reshape(len(values), -1)]
        for x in pull_back(jnp.ones_like(values))
    ]
    assert values[0] == 0 and not np.any(gradients, axis=(0, 2))[0]
    for index in range(1, len(values)):
        expected = compute_exact_kl(*(x[index] for x in jax.tree.leaves((p, q))))
        for actual_part, expected_part in zip((values, *gradients), expected, strict=True):
            assert_close(actual_part[index], expected_part)


TRIL, OTHER_TRIL = np.array([[1, 0], [0.75, 2.0**-20]]), np.array([[2, 0], [0.5, 1.5]])
LOC, OTHER_LOC = np.array([0.3, 1.7]), np.array([-1.0, 2.0])


@pytest.mark.parametrize(
    "q",
    [
        ig.Params(loc=OTHER_LOC, covariance_matrix=OTHER_TRIL @ OTHER_TRIL.T),
        ig.Params(loc=OTHER_LOC, precision_matrix=np.linalg.inv(OTHER_TRIL @ OTHER_TRIL.T)),
        np.array([-0.5, 1.0, -10 / 72, 1 / 9, -2 / 9]),
    ],
    ids=["covariance", "precision", "theta"],
)
def test_other_point_in_another_form(q, x64):
    p = ig.Params(loc=LOC, scale_tril=TRIL * [1, 2.0**-20])
    standard_q = MVN.to_params(q)
    q_arrays = standard_q["loc"], np.linalg.cholesky(standard_q["covariance_matrix"])
    value, gradient = jax.value_and_grad(ig.kl_divergence, 1)(MVN, p, q)
    expected_value, expected_gradient, _ = compute_exact_kl(LOC, p["scale_tril"], *q_arrays)
    assert_close(value, expected_value)
    assert_close(jnp.append(gradient["loc"], gradient["scale_tril"]), expected_gradient)


@pytest.mark.parametrize("size", [2, 5])
def test_invalid_factors_affect_their_own_element(size):
    family = families.multivariate_normal(size)
    trils = np.tile(np.eye(size, dtype=np.float32), (6, 1, 1))
    trils[1, 0, 1], trils[2, 1, 1], trils[3, 1, 0], trils[4, 0, 0] = 1e-30, 0, np.nan, np.inf
    locs = np.zeros((6, size), np.float32)
    locs[5, 0] = np.inf

    def compute_kls(trils, scale):
        q = ig.Params(loc=0, scale_tril=scale * jnp.eye(size))
        return ig.kl_divergence(family, ig.Params(loc=locs, scale_tril=trils), q)

    values, pull_back = jax.vjp(compute_kls, trils, 2.0)
    np.testing.assert_array_equal(np.isnan(values), np.arange(6) > 0)
    tril_gradient, scale_gradient = pull_back(jnp.eye(6)[0])
    assert not tril_gradient[1:].any()
    assert_close(scale_gradient, size * 0.375)
    assert np.isnan(pull_back(jnp.ones(6))[0][1:]).all()


def compute_plain_normal_psi(theta):
    return -(theta[0] ** 2) / (4 * theta[1]) + jnp.log(jnp.sqrt(-jnp.pi / theta[1]))


NORMAL = families.normal()
OWN_NORMAL = ig.Family(
    compute_plain_normal_psi,
    [0.0, -0.5],
    from_params=lambda loc, scale: jnp.stack([loc, -0.5]) / scale**2,
    check_reference=False,
)


@pytest.mark.parametrize("family", [NORMAL, OWN_NORMAL], ids=["built-in", "own"])
def test_scalar_scales_over_the_range_of_float32(family, dtype):
    rng = np.random.default_rng(0)
    scale = 2.0 ** np.linspace(-124, 126, 400)
    steps = 10 ** rng.uniform(-7, 0, (2, 400)) * rng.choice([-1, 1], (2, 400))
    loc = scale * np.minimum(10 ** rng.uniform(0, 6, 400), 2.0**126 / scale)
    arrays = np.array([loc, scale, loc + scale * steps[0], scale * 3 ** steps[1]], np.float32)
    arrays[:, :3] = [[3e38, 0, 0], [1e38, 1e-30, 1e9], [-3e38, 0, 0], [3e38, 1e30, 1e-9]]
    p, q = (ig.Params(loc=x, scale=y) for x, y in arrays.astype(dtype).reshape(2, 2, -1))
    assert is_factored(family, p).all()
    values, pull_back = jax.vjp(functools.partial(ig.kl_divergence, family, p), q)
    gradients = np.stack(jax.tree.leaves(pull_back(jnp.ones_like(values))), -1)
    for value, gradient, (a, s, b, t) in zip(values, gradients, to_mpf(arrays.T), strict=True):
        square = (s**2 + (a - b) ** 2) / t**2
        assert_close(value, (square - 1) / 2 - mp.log(s / t))
        if 1e-8 < t < 1e20:  # Beyond this, the gradient leaves the range of float32.
            assert_close(gradient, [(b - a) / t**2, (1 - square) / t])


def test_sign_of_a_scale_means_what_from_params_says():
    p, q = ig.Params(loc=[0, 0, 0, np.inf], scale=[-1, 0, np.inf, 1]), [0.0, -0.125]
    assert np.isnan(ig.kl_divergence(NORMAL, p, q)).all()
    expected = [np.log(2) - 0.375, np.nan, np.nan, np.nan]
    np.testing.assert_allclose(ig.kl_divergence(OWN_NORMAL, p, q), expected, 1e-6)


def test_diagonal_normal():
    family = ig.independent(NORMAL, 5)
    loc, scale = np.float32([0, 1, 2, 3, 1e6]), np.float32([1, 2, 3, 4, 0.3])
    p, q = ig.Params(loc=loc, scale=scale), ig.Params(loc=loc + 1, scale=scale)
    assert is_factored(family, p)
    gradient = jax.grad(ig.kl_divergence, 2)(family, p, q)
    assert_close(jnp.append(gradient["loc"], gradient["scale"]), np.append(scale**-2, -(scale**-3)))


WISHART_POINTS = [
    ig.Params(concentration=3.5, scale_tril=OTHER_TRIL),
    ig.Params(concentration=6.0, scale_tril=np.array([[1.0, 0], [-0.5, 2]])),
]
COPIES = ig.Params(loc=[LOC, OTHER_LOC], scale_tril=[x["scale_tril"] for x in WISHART_POINTS])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "p", "q"),
    [
        (families.wishart(2), *WISHART_POINTS),
        (ig.independent(MVN, 2), COPIES, jax.tree.map(lambda x: x[::-1], COPIES)),
    ],
    ids=["wishart", "independent"],
)
def test_derivatives_agree_with_those_through_theta(family, p, q, x64):
    def compute_derivatives(convert_point):
        def compute_kl(t):
            def move_point(point, rate):
                return convert_point(jax.tree.map(lambda x: x + rate * t * x * x, point))

            return ig.kl_divergence(family, move_point(p, 0.1), move_point(q, -0.2))

        return np.ravel(
            jax.jit(lambda t: jax.jvp(jax.value_and_grad(compute_kl), (t,), (1.0,)))(0.0)
        )

    assert is_factored(family, p)
    expected = compute_derivatives(lambda point: family.from_params(**point))
    assert_close(compute_derivatives(lambda point: point), expected)


@pointwise(point="point")
def is_factored(family, point, *, call):
    return FactoredPoints.from_call(family, call) is not None


def convert_with_floor(loc, scale_tril):
    return convert_own_params(
        loc, scale_tril + jnp.diag(jnp.maximum(1e-12 - jnp.diag(scale_tril), 0))
    )


@pytest.mark.parametrize(
    ("from_params", "expected"),
    [
        (
            lambda loc, scale_tril: convert_own_params(
                loc, jnp.linalg.cholesky(scale_tril @ scale_tril.T)
            ),
            True,
        ),
        (functools.partial(convert_own_params, jitter=1e-20), False),
        (convert_with_floor, False),
        (lambda loc, scale_tril: convert_own_params(loc, jnp.tanh(scale_tril)), False),
        (jax.tree_util.Partial(convert_own_params, jitter=jnp.zeros(())), False),
    ],
    ids=["equivalent", "jitter", "floor", "other function", "weight"],
)
def test_factor_is_used_only_if_it_gives_the_operands(from_params, expected):
    point = ig.Params(loc=LOC, scale_tril=TRIL)
    assert is_factored(build_own_family(2, from_params), point) == expected


def convert_scalar_params(loc, scale):
    return jnp.stack([loc / scale**2, -0.5 / scale**2])


def convert_with_weight(select_scale, weight):
    return jax.tree_util.Partial(
        lambda weight, loc, scale: convert_scalar_params(loc, select_scale(weight, scale)), weight
    )


@pytest.mark.parametrize(
    ("from_params", "extra_params"),
    [
        (lambda loc, scale: convert_scalar_params(loc, jnp.maximum(scale, abs(loc) / 10)), {}),
        (lambda loc, scale: convert_scalar_params(loc, jnp.minimum(scale, 9 * abs(loc))), {}),
        (lambda loc, scale, on: convert_scalar_params(jnp.where(on, loc, 0), scale), {"on": 0}),
        (
            lambda loc, scale, off: convert_scalar_params(loc, jnp.where(off == 1, 3, scale)),
            {"off": 1},
        ),
        (convert_with_weight(lambda k, scale: scale * 2.0**k, jnp.array(2)), {}),
        (convert_with_weight(lambda flag, scale: jnp.where(flag, 3, scale), jnp.array(True)), {}),
        (convert_with_weight(jnp.fmax, jnp.array(3.0)), {}),
    ],
    ids=["relative floor", "relative cap", "mask", "flag", "integer", "boolean", "ignored NaN"],
)
def test_params_agree_with_a_piecewise_from_params(from_params, extra_params):
    family = ig.Family(
        lambda theta: -(theta[0] ** 2) / (4 * theta[1]) - jnp.log(-theta[1]) / 2,
        [0.0, -1.0],
        from_params=from_params,
    )
    p, q = (ig.Params(loc=loc, scale=1.0, **extra_params) for loc in (50.0, 0.0625))
    expected = ig.kl_divergence(family, family.from_params(**p), family.from_params(**q))
    assert_close(ig.kl_divergence(family, p, q), expected)


def test_factor_of_the_operand_itself(x64):
    p, q = (
        ig.Params(concentration=5.0, scale_tril=x["scale_tril"])
        for x in sample_pairs(2, 1e7, "float64")
    )
    actual = ig.kl_divergence(families.inverse_wishart(2), p, q)
    # At equal degrees of freedom ν, this is ν times a KL of normals with the scales exchanged.
    pairs = zip(q["scale_tril"], p["scale_tril"], strict=True)
    expected = [5 * compute_exact_kl(LOC, a, LOC, b)[0] for a, b in pairs]
    assert actual[0] == 0
    assert_close(actual[3:, None], np.array(expected)[3:, None])


def test_factor_is_found_while_debugging():
    with jax.disable_jit():
        assert is_factored(MVN, ig.Params(loc=LOC, scale_tril=TRIL))


def test_operand_that_is_not_linear_in_theta_is_not_factored():
    point = ig.Params(loc=LOC, mean_precision=2, concentration=5, scale_matrix=np.eye(2))
    assert not is_factored(families.normal_inverse_wishart(2), point)
