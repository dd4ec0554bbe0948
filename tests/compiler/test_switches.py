"""The search for comparisons, roundings and narrow peaks in the program of a function."""

import jax
import jax.numpy as jnp
import pytest
from jax.scipy.special import gammaln, log_ndtr

import infogeo_jax as ig
from infogeo_jax.compiler.switches.extraction import extract_switches
from infogeo_jax.core.expectations import attach_member_breakpoints


def select_by_scan(x):
    edges = jnp.array([30, 30.001])
    return jax.lax.scan(lambda total, edge: (total + (x > edge), total), 0, edges)[0] == 1


NARROW_BINS = {
    "abs": lambda x: jnp.abs(x - 30.0005) < 5e-4,
    "square": lambda x: (x - 30.0005) ** 2 < 25e-8,
    "sign": lambda x: jnp.sign(x - 30) - jnp.sign(x - 30.001),
    "heaviside": lambda x: jnp.heaviside(x - 30, 0.5) * jnp.heaviside(30.001 - x, 0.5),
    "floor": lambda x: jnp.floor(1000 * x) == 30_000,
    "floor_divide": lambda x: x // 0.001 == 30_000,
    "cast": lambda x: jnp.zeros(10**5).at[30_000].set(1)[(1000 * x).astype(int)],
    "searchsorted": lambda x: jnp.searchsorted(jnp.array([30, 30.001]), x) == 1,
    "argmin": lambda x: jnp.argmin((x - jnp.array([29.9995, 30.0005, 30.0015])) ** 2) == 1,
    "clip": lambda x: jnp.clip(1 - jnp.abs(x - 30.0005) / 5e-4, 0, 1),
    "cond": lambda x: jax.lax.cond(x > 30, lambda: x < 30.001, lambda: False),
    "checkpoint": jax.checkpoint(jax.jit(lambda x: jax.nn.relu(25e-8 - (x - 30.0005) ** 2))),
    "scan": select_by_scan,
    "gaussian": lambda x: jnp.exp(-(((x - 30) / 1e-3) ** 2)),
    "sigmoids": lambda x: jax.nn.sigmoid(1e5 * (x - 30)) - jax.nn.sigmoid(1e5 * (x - 30.001)),
    "mixture": lambda x: jnp.logaddexp(-(x**2), -(((x - 30) / 1e-3) ** 2)),
}


@pytest.mark.parametrize("name", NARROW_BINS)
def test_narrow_bin_is_detected_between_distant_points(name, x64):
    switches = extract_switches(NARROW_BINS[name], jnp.zeros(()), is_integer=False)
    changes = jax.jit(switches.detect_changes)(jnp.array([29.0, 31.0]))
    assert changes.any()


@pytest.mark.parametrize(
    ("function", "period"),
    [
        (lambda x: (x % 4 == 0) | (x.astype(int) % 6 == 1), 12),
        (lambda x: (-1.0) ** x, 2),
        (lambda x: x.astype(int) & 3, 4),
        (lambda x: (x // 7) % 2, 0),
    ],
    ids=["remainders", "power", "bit_mask", "blocks"],
)
def test_period_on_the_integers(function, period):
    assert extract_switches(function, jnp.zeros(()), is_integer=True).layout.period == period


@pytest.mark.parametrize(
    "family", [ig.families.gamma(), ig.families.weibull(2), ig.families.poisson()], ids=repr
)
def test_smooth_functions_and_support_masks_have_no_switches(family, x64):
    def compute_statistics(x):
        network = jnp.tanh(jnp.arange(3.0) * (x - 1)) @ jnp.ones((3, 2))
        special_terms = jax.nn.softplus(x), log_ndtr(x), gammaln(x)
        return jnp.hstack([x**2 / (1 + x), jnp.exp(-x), jnp.sin(x), network, *special_terms])

    custom_family = ig.Family.from_statistics(
        compute_statistics, family.support, check_reference=False
    )
    for member_family in (family, custom_family):
        assert attach_member_breakpoints(member_family, family.support) is family.support
