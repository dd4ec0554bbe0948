"""Plotted coordinates match closed forms."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import infogeo_jax as ig

pytestmark = pytest.mark.thorough
NORMAL = ig.families.normal()


@pytest.fixture
def ax():
    return Figure().subplots()


def test_normal_fisher_rao_geodesic_lies_on_an_ellipse(ax):
    p, q = NORMAL.from_params(loc=[-2, 2], scale=1)
    assert ig.plot.geodesics(NORMAL, p, q, "fisher_rao", plane="params", ax=ax) is ax
    loc, scale = ax.lines[0].get_xydata()[:-1].T
    np.testing.assert_allclose(loc**2 / 2 + scale**2, 3, rtol=1e-5)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("loc", "scale")


def test_kl_ball_and_fisher_ellipse_match_closed_forms(ax):
    ig.plot.kl_ball(NORMAL, [0, -0.5], 0.3, plane="params", ax=ax)
    ig.plot.fisher_ellipses(NORMAL, [0, -0.125], 0.1, plane="params", ax=ax)
    (loc, scale), (x, y) = (patch.get_xy().T for patch in ax.patches)
    np.testing.assert_allclose((loc**2 + scale**2 - 1) / 2 - np.log(scale), 0.3, rtol=1e-4)
    np.testing.assert_allclose((x**2 + 2 * (y - 2) ** 2) / 4, 0.01, rtol=1e-4)


def test_style_aliases_override_the_defaults(ax):
    ig.plot.kl_contours(NORMAL, [0, -0.5], 0.3, ax=ax, lw=3, c="red")
    corners = [[0, -1], [1, -1], [1, -2], [0, -2]]
    ig.plot.geodesic_grid(NORMAL, corners, "e", ax=ax, lw=3, c="red")
    assert {(line.get_linewidth(), line.get_color()) for line in ax.lines} == {(3, "red")}
    ig.plot.fisher_ellipses(NORMAL, [0, -0.5], ax=ax, fc="red", alpha=1)
    assert ax.patches[0].get_facecolor() == (1, 0, 0, 1)


@pytest.mark.parametrize("plot", [ig.plot.kl_ball, ig.plot.kl_contours, ig.plot.fisher_ellipses])
@pytest.mark.parametrize("center", [[0, 0.5], [np.nan, -1]])
def test_invalid_center_raises(plot, center, ax):
    with pytest.raises(ValueError, match="inside the domain of normal"):
        plot(NORMAL, center, 0.1, ax=ax)


def test_negative_radius_raises(ax):
    with pytest.raises(ValueError, match="`radius` must be finite and nonnegative"):
        ig.plot.kl_ball(NORMAL, [0, -0.5], -0.1, ax=ax)


def test_categorical_points_use_simplex_coordinates(ax):
    ig.plot.points(ig.families.categorical(3), [[0, 0, 0], [-np.inf, 0, -np.inf]], ax=ax)
    np.testing.assert_allclose(
        ax.collections[0].get_offsets(), [[0.5, 12**-0.5], [1, 0]], atol=1e-6
    )
    with pytest.raises(ValueError, match="two parameters or three classes"):
        ig.plot.points(ig.families.dirichlet(3), [1, 1, 1], ax=ax)


def test_poisson_density_plot_matches_scipy_pmf(ax):
    poisson, data = ig.families.poisson(), ig.Samples([0, 1, 2, 5])
    ig.plot.density(poisson, data, ig.m_project(poisson, data), ax=ax)
    x, y = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(y, stats.poisson(2).pmf(x), rtol=1e-5)
