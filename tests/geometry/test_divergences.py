import numpy as np

import infogeo_jax as ig
from tests.exact import assert_close


def test_geodesics_broadcast_over_endpoints_and_times():
    normal = ig.families.normal()
    loc, t = np.array([[-2.0], [1e6]]), np.linspace(0, 1, 5)
    p, q = (np.stack([x, np.full_like(x, -0.5)], -1) for x in (loc, loc + 4))
    mixture = normal.to_params(ig.m_geodesic(normal, p, q, t))
    assert_close(mixture["loc"], loc + 4 * t)
    assert_close(mixture["scale"], np.tile(np.sqrt(1 + 16 * t * (1 - t)), (2, 1)))
    assert_close(ig.e_geodesic(normal, p, q, t)[..., 0], loc + 4 * t)
