"""High-precision reference values from mpmath, and the accuracy assertions."""

import mpmath as mp
import numpy as np

mp.mp.dps = 150
TOLERANCE = {"float32": 1e-5, "float64": 1e-8}
_DIFFERENCE_STEP = mp.mpf(10) ** -35  # Central differences, nested three deep, keep 45 digits.
_INPUT_PERTURBATION = 100 * 2.0**-53


def to_mpf(x):
    return np.vectorize(lambda v: mp.mpf(float(v)), otypes=[object])(np.asarray(x))


def build_derivative(function):
    """Returns the Jacobian of ``function`` by central differences, with the input axis last."""

    def compute_central_differences(x):
        steps = np.diag([_DIFFERENCE_STEP * (abs(v) or 1) for v in x])
        columns = [(function(x + h) - function(x - h)) / (2 * h.sum()) for h in steps]
        return np.stack([np.asarray(column, object) for column in columns], -1)

    return compute_central_differences


def compute_log_bessel_integral(p, a, b):
    return mp.log(2 * mp.besselk(p, 2 * mp.sqrt(a * b))) + p * mp.log(b / a) / 2


def compute_log_sphere_integral(n, squared_norm):
    order = mp.mpf(n) / 2
    log_area = mp.log(2) + order * mp.log(mp.pi) - mp.loggamma(order)
    return log_area + mp.log(mp.hyp0f1(order, squared_norm / 4, maxterms=10**6))


def compute_log_factorial_series(a, b):
    terms = [mp.mpf(1)]
    total, rate = terms[0], mp.exp(a)
    while len(terms) < 8 or terms[-1] > total * mp.mpf(10) ** -130:
        terms.append(terms[-1] * rate / mp.mpf(len(terms)) ** b)
        total += terms[-1]
    return mp.log(total)


def compute_bregman_divergence(psi, p, q):
    return psi(q) - psi(p) - build_derivative(lambda s: psi(p + s[0] * (q - p)))(to_mpf([0]))[0]


def assert_accurate(actual, function, *inputs):
    """Asserts that each row of ``actual`` equals ``function`` of the same rows of ``inputs``.

    The error must be within the dtype's relative tolerance, or within the change in ``function``
    under a relative input perturbation of ``_INPUT_PERTURBATION``.
    """
    tolerance, tiny = TOLERANCE[actual.dtype.name], np.finfo(actual.dtype).tiny
    for row, *args in zip(np.asarray(actual, float), *inputs, strict=True):
        flat_inputs, split_indices = (
            to_mpf(np.concatenate(args)),
            np.cumsum([len(x) for x in args])[:-1],
        )

        def evaluate_reference(flat_inputs, split_indices=split_indices):
            return np.asarray(function(*np.split(flat_inputs, split_indices)), object)

        expected_mpf = evaluate_reference(flat_inputs)
        expected = expected_mpf.astype(float)
        error = np.abs(row - expected).max()
        if not error <= tolerance * np.abs(expected).max() + tiny:
            sensitivity = sum(
                np.abs(evaluate_reference(flat_inputs + h) - expected_mpf)
                for h in np.diag(flat_inputs * _INPUT_PERTURBATION)
            )
            assert error <= np.max(sensitivity), f"at {args}: actual {row}, expected {expected}"


def assert_close(actual, expected, tolerance=None):
    """Asserts closeness relative to the largest ``expected`` magnitude along the last axis.

    ``tolerance`` defaults to that of the dtype of ``actual``. NaN always fails.
    """
    tolerance = tolerance or TOLERANCE[actual.dtype.name]
    actual, expected = (
        np.atleast_1d(np.asarray(actual, float)),
        np.atleast_1d(np.asarray(expected, float)),
    )
    assert actual.shape == expected.shape
    max_error = tolerance * np.abs(expected).max(-1, keepdims=True)
    assert (np.abs(actual - expected) <= max_error).all(), f"actual {actual}, expected {expected}"
