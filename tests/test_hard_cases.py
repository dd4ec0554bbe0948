"""Numerically difficult inputs on which similar libraries have failed, with mpmath references."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infogeo_jax as ig

pytestmark = pytest.mark.optimized
CASES = json.loads((Path(__file__).parent / "cases" / "hard.json").read_text())
TOLERANCE = {"float32": 1e-5, "float64": 1e-8}


def compute_kl_gradient_wrt_q(family, p, q):
    return jax.grad(ig.kl_divergence, 2)(family, p, q)


FUNCTIONS = vars(ig) | {"grad_q_kl_divergence": compute_kl_gradient_wrt_q}


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(
            case,
            name,
            marks=[pytest.mark.thorough] * (case["function"] == "fisher_rao_distance"),
            id=f"{case['function']}-{case['family'][0]}-{case['why']}-{name}",
        )
        for case in CASES
        for name in case["dtypes"]
    ],
)
def test_hard_case_matches_mpmath(case, precision):
    with jax.enable_x64(precision == "float64"):
        family = getattr(ig.families, case["family"][0])(*case["family"][1:])
        actual = FUNCTIONS[case["function"]](
            family, *(jnp.asarray(x, precision) for x in case["args"])
        )
    if case["function"] == "fit":
        assert actual.status == ig.Status[case.get("status", "SUCCESS")]
        actual = actual.theta
    assert actual.dtype == precision
    expected = np.array(case["want"], float)
    tolerance = max(TOLERANCE[precision], case.get("rtol", 0))
    if case["function"] in ("fit", "to_natural") or not np.isfinite(expected).all():
        np.testing.assert_allclose(actual, expected, rtol=tolerance)
    else:
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=tolerance * np.abs(expected).max()
        )
