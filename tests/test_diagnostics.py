import jax
import jax.numpy as jnp
import pytest

import infogeo_jax as ig
from tests.registry import REGISTRY

families = ig.families
pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    "name", ["beta", "categorical", "geometric", "wishart", "von_mises", "users"]
)
def test_valid_families_pass_check(name):
    report = ig.check(REGISTRY[name].family)
    assert report.ok, report


INVALID_FAMILIES = {
    "not convex": ig.Family(lambda t: t[0] ** 2 + t[1] ** 2 + 3 * t[0] * t[1], [0.0, 0.0]),
    "outside its domain": ig.Family(
        lambda t: -jnp.log(jnp.abs(t[0] * t[2] - t[1] ** 2)), [1.0, 0.0, 1.0]
    ),
    "derivatives are NaN": ig.Family(lambda t: jnp.cosh(jnp.linalg.norm(t)), [1.0, 1.0]),
    "disagrees with `sufficient_statistics`": families.poisson().replace(log_base_measure=None),
    "disagrees with `sampler`": families.dirichlet(3).replace(
        sampler=lambda key, t: jax.random.dirichlet(key, t + 1)
    ),
    "does not undo": ig.Family(
        lambda t: jnp.exp(t[0]),
        [0.0],
        from_params=lambda rate: rate[None],
        to_params=lambda t: {"rate": jnp.exp(t[0])},
    ),
}


@pytest.mark.parametrize("message", INVALID_FAMILIES)
def test_check_reports_each_defect(message):
    report = ig.check(INVALID_FAMILIES[message])
    assert not report.ok
    assert message in report.problems[0]


def test_check_infers_missing_support():
    exponential = ig.Family(lambda t: -jnp.log(-t[0]), [-1.0], sufficient_statistics=lambda x: x)
    assert ig.check(exponential).ok
    assert "disagrees" in str(ig.check(exponential.replace(sufficient_statistics=lambda x: 2 * x)))
