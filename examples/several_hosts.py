"""Fit, cluster and search data that is sharded across hosts. Start one process on every host.

Under Slurm, MPI, Kubernetes or on a TPU pod, it needs no arguments. Elsewhere, pass the
coordinator's address and port, the number of processes, and the index of this process.
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import infogeo_jax as ig


def simulate_local_data(process_index: int, row_count: int = 2**15) -> np.ndarray:
    """Samples this process's shard of the data from a mixture of two normals."""
    rng = np.random.default_rng(process_index)
    return np.float32(rng.normal(rng.choice([0, 10], row_count), 0.5))


def analyze_data() -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns a fitted normal's θ, the 2-means objective, and the 3 smallest KLs from N(0, 1)."""
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    x = jax.make_array_from_process_local_data(sharding, simulate_local_data(jax.process_index()))
    unit_normal = ig.families.normal_known_scale(1.0)

    @jax.jit
    def compute_results(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        thetas = unit_normal.from_params(loc=x)
        clusters = ig.kmeans(jax.random.key(0), unit_normal, thetas, 2)
        return (
            ig.fit(ig.families.normal(), x).theta,
            clusters.value,
            ig.nearest(unit_normal, [0.0], thetas, 3)[0],
        )

    return compute_results(x)


if __name__ == "__main__":
    jax.distributed.initialize(*sys.argv[1:2], *map(int, sys.argv[2:]))
    print(f"host {jax.process_index()}:", *analyze_data())
