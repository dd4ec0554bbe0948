"""Sharded batches on virtual devices, whose configuration requires a subprocess."""

import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import infogeo_jax as ig
from examples import several_hosts

# Without LLVM's optimizations, sorting the rows would take minutes.
pytestmark = pytest.mark.optimized


def test_batches_keep_their_sharding():
    subprocess.run(
        [sys.executable, "-W", "error", "-m", __name__, "check_batch_sharding"], check=True
    )


@pytest.mark.thorough
def test_sharded_rows_are_not_gathered():
    subprocess.run(
        [sys.executable, "-W", "error", "-m", __name__, "check_row_sharding"], check=True
    )


@pytest.mark.thorough
def test_shard_map_mixes_sharded_and_replicated_arguments():
    # Unlike the other checks here, this one is small enough to skip LLVM's optimizations.
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "true"}
    command = [sys.executable, "-W", "error", "-m", __name__, "check_shard_map"]
    subprocess.run(command, check=True, env=environment)


@pytest.mark.thorough
def test_two_process_results_match_numpy():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, "-m", __name__, "run_host", address, i]) for i in "01"
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


def run_host(address, process_index):
    jax.distributed.initialize(
        address,
        2,
        int(process_index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    theta, value, divergences = several_hosts.analyze_data()
    x = np.concatenate([several_hosts.simulate_local_data(i) for i in range(2)]).astype(float)
    np.testing.assert_allclose(theta, np.array([x.mean(), -0.5]) / x.var(), rtol=1e-5)
    np.testing.assert_allclose(divergences, np.sort(x**2 / 2)[:3], rtol=1e-5)
    np.testing.assert_allclose(
        value, sum(cluster.var() * cluster.size / 2 for cluster in (x[x < 5], x[x > 5])), rtol=1e-5
    )


def check_row_sharding():
    family, x = ig.families.exponential(), np.random.default_rng(0).gamma(2, size=40_000)
    queries = -np.arange(1.0, 9)[:, None]

    def compute_results(x):
        points = -x[:, None]
        kl_matrix, nearest_divergences = (
            ig.pairwise_kl(family, points, queries),
            ig.nearest(family, queries, points, 2)[0],
        )
        return (
            kl_matrix,
            ig.nearest(family, points, queries, 1)[0],
            nearest_divergences,
            ig.fit(family, x).theta,
        )

    x = np.float32(x)
    ratio = -queries.T / x[:, None]
    kl_matrix, reverse_kl_matrix = ratio - 1 - np.log(ratio), 1 / ratio - 1 + np.log(ratio)
    expected_results = (
        kl_matrix,
        kl_matrix.min(1, keepdims=True),
        np.sort(reverse_kl_matrix.T)[:, :2],
        [-1 / x.mean(dtype=float)],
    )
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("rows",), (axis_type,))
        sharding = NamedSharding(mesh, PartitionSpec("rows"))
        sharded = jax.device_put(x, sharding)
        with jax.set_mesh(mesh):
            compiled = jax.jit(compute_results).lower(sharded).compile()
            results = compiled(sharded)
            clusters = ig.kmeans(jax.random.key(0), family, -sharded[:, None], 3)
        for actual, expected in zip(results, expected_results, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-15)
        assert not re.findall(r"\[\S*(?:10000|40000)\S* all-gather.*", compiled.as_text())
        for actual in (*results[:2], clusters.raise_if_failed().labels):
            assert actual.sharding.is_equivalent_to(sharding, actual.ndim), (
                axis_type,
                actual.sharding,
            )


def check_batch_sharding():
    family = ig.families.exponential()
    rates = np.arange(1.0, 9, dtype=np.float32)

    @jax.jit
    def compute_results(p):
        def compute_projection_value(p):
            return ig.e_project(family, p, ig.MeanConstraints([[1]], [3.0])).value.sum()

        return ig.kl_divergence(family, p, [-1 - 2.0**-20]), jax.grad(compute_projection_value)(p)[
            :, 0
        ]

    relative_difference = (1 + 2.0**-20) / rates.astype(float) - 1
    expected_results = relative_difference - np.log1p(relative_difference), 1 / rates - 3
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("batch",), (axis_type,))
        sharding = NamedSharding(mesh, PartitionSpec("batch"))
        points = jax.device_put(-rates[:, None], sharding)
        with jax.set_mesh(mesh):
            results = compute_results(points)
        results += (ig.to_mean(family, points)[:, 0],)
        for actual, expected in zip(results, [*expected_results, 1 / rates], strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5)
            assert actual.sharding.is_equivalent_to(sharding, 1), (axis_type, actual.sharding)


def check_shard_map():
    family, key = ig.families.exponential(), jax.random.key(0)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)

    def compute_results(a, b, c):
        """``a`` varies over the axis x, ``b`` over y, and ``c`` over neither."""
        scaled = ig.Family(lambda theta: -c * jnp.log(-b * theta[0]), [-1.0])
        return [
            ig.kl_divergence(family, -a[None], -c[None]),
            ig.to_natural(scaled, a[None])[0],
            ig.fit(family, jnp.stack([a, b, c])).theta[0],
            ig.fisher_rao_distance(family, -a[None], -b[None]),
            ig.sample(key, family, -a[None]) / ig.sample(key, family, -c[None]),
        ]

    def compute_expected(a, b, c):
        return [c / a - 1 - jnp.log(c / a), -c / a, -3 / (a + b + c), jnp.log(b / a), c / a]

    def evaluate_grid(function, a, b, c):
        def compute_block(a, b, c):
            return jnp.stack(function(a[0], b[0], c))[None, None]

        in_specs = (jax.P("x"), jax.P("y"), jax.P())
        mapped = jax.shard_map(
            compute_block, mesh=mesh, in_specs=in_specs, out_specs=jax.P("x", "y")
        )
        values, vjp = jax.vjp(mapped, a, b, c)
        return values, *vjp(1 + values)

    arguments = jnp.array([1.0, 2.0]), jnp.array([4.0, 7.0]), jnp.array(3.0)
    results = [
        jax.jit(evaluate_grid, static_argnums=0)(function, *arguments)
        for function in (compute_results, compute_expected)
    ]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1] == "run_host" else 4)
    jax.config.update("jax_platforms", "cpu")
    globals()[sys.argv[1]](*sys.argv[2:])
