"""The time of every public function, relative to ψ on the same points (the `width` selector)."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

import infogeo_jax as ig
from benchmarks.api_calls import API_CALLS, ApiCall, ArrayFunction
from benchmarks.harness import measure_median_times

# For calls that take a dataset: its minimum row count, and the number of datasets under `vmap`.
_MIN_DATASET_ROWS, _VMAP_DATASET_COUNT = 100, 10
_SECONDS_PER_CONFIG = 0.3


class CallConfig(NamedTuple):
    """The JAX transformation, maximum batch size and family with which a function is timed."""

    transformation: str
    batch_size: int
    family_name: str

    def __str__(self) -> str:
        size = f"up to {self.batch_size:.0e}".replace("e+0", "e") if self.batch_size > 1 else "one"
        return f"{self.transformation}, {size}, {self.family_name}"


class Cost(NamedTuple):
    """The timings of one function in one configuration."""

    seconds: float
    ratio_to_psi: float  # `seconds` divided by the time of a jitted `log_partition`.
    first_call_seconds: float
    finite_fraction: float  # The fraction of finite values, minimized over the output leaves.


def _compute_gamma_psi(theta: Array) -> Array:
    """Computes the gamma log-partition function with standard JAX operations."""
    return gammaln(theta[0]) - theta[0] * jnp.log(-theta[1])


def _compute_dirichlet_psi(alpha: Array) -> Array:
    """Computes the Dirichlet log-partition function with standard JAX operations."""
    return gammaln(alpha).sum() - gammaln(alpha.sum())


def _make_custom_family(family: ig.Family, psi: Callable[[Array], Array]) -> ig.Family:
    """Emulates a user-defined family: ``psi`` without the ``guess`` and ``recenter`` hooks."""
    return family.replace(log_partition=psi, guess=None, recenter=None)


# Each factory takes `SizeLimits.high_dim`, which the gamma families ignore.
_FAMILY_FACTORIES: dict[str, Callable[[int], ig.Family]] = {
    "gamma": lambda _: ig.families.gamma(),
    "own gamma": lambda _: _make_custom_family(ig.families.gamma(), _compute_gamma_psi),
    "categorical": ig.families.categorical,
    "own Dirichlet": lambda dim: _make_custom_family(
        ig.families.dirichlet(dim), _compute_dirichlet_psi
    ),
}
ALL_CONFIGS = [
    CallConfig(*fields)
    for fields in itertools.product(
        ("plain", "jit", "vmap", "grad"), (1, 10**3, 10**6), _FAMILY_FACTORIES
    )
]
# Covers each transformation, batch size and family at least once.
DEFAULT_CONFIGS = [
    CallConfig("plain", 1, "gamma"),
    CallConfig("jit", 10**6, "gamma"),
    CallConfig("grad", 10**6, "gamma"),
    CallConfig("vmap", 10**6, "own gamma"),
    CallConfig("grad", 10**3, "categorical"),
    CallConfig("jit", 10**6, "own Dirichlet"),
]


def _make_arg_factories(
    family_name: str, family: ig.Family, count: int, seed: int
) -> dict[str, Callable[[], ArrayLike]]:
    """Returns a factory for each argument name. Positive parameters span a factor of 100."""
    rng = np.random.default_rng(seed)
    shape = (count, family.dim)

    def sample_points() -> np.ndarray:
        if family_name == "categorical":
            return rng.normal(0, 2, shape)
        return 10 ** rng.uniform(-0.5, 1.5, shape) * np.sign(family.reference)

    def sample_observations() -> np.ndarray:
        if family_name == "categorical":
            return rng.permutation(np.arange(count) % family.dim)
        concentrations = np.where(rng.random((count, *[1] * len(family.event_shape))) < 0.5, 2, 20)
        x = rng.gamma(concentrations, size=(count, *family.event_shape))
        return x / x.sum(1, keepdims=True) if family.event_shape else x

    p = sample_points()
    return {
        "p": lambda: p,
        "q": sample_points,
        "q_close": lambda: p * (1 + 1e-5 * rng.normal(size=shape)),
        "v": lambda: p * rng.uniform(-0.1, 0.1, shape),
        "eta": lambda: ig.to_mean(family, sample_points()),
        "x": sample_observations,
        "weights": lambda: rng.uniform(0.5, 2, count),
    }


def _apply_transformation(
    transformation: str, function: ArrayFunction, takes_dataset: bool
) -> ArrayFunction:
    """Applies ``transformation`` and ``jit`` to ``function``. "plain" returns it unchanged."""

    def compute_value_and_vjp(first_arg: Array, *other_args: Array) -> chex.ArrayTree:
        result, pullback = jax.vjp(lambda x: function(x, *other_args), first_arg)
        return result, pullback(jax.tree.map(jnp.cos, result))

    def call_with_vmap(*args: Array) -> chex.ArrayTree:
        batched_args = (
            x.reshape(_VMAP_DATASET_COUNT, -1, *x.shape[1:]) if takes_dataset else x for x in args
        )
        return jax.vmap(function)(*batched_args)

    if transformation == "plain":
        return function
    return jax.jit(
        {"jit": function, "vmap": call_with_vmap, "grad": compute_value_and_vjp}[transformation]
    )


@functools.cache
def _get_jitted_psi(family: ig.Family) -> Callable[[Array], Array]:
    """Returns the jitted ``log_partition`` of ``family``, whose time is the unit of cost."""
    return jax.jit(functools.partial(ig.log_partition, family))


def measure_cost(call: ApiCall, config: CallConfig, seed: int, scale: int) -> Cost:
    """Times ``call`` in ``config``, with the batch size capped by ``call.limits`` and scaled."""
    family = _FAMILY_FACTORIES[config.family_name](call.limits.high_dim)
    max_count = (
        call.limits.max_high_dim_batch_size
        if family.dim == call.limits.high_dim
        else call.limits.max_batch_size
    )
    count = min(config.batch_size, max_count) * (scale if config.batch_size > 1 else 1)
    count = (
        max(
            count,
            _MIN_DATASET_ROWS * (_VMAP_DATASET_COUNT if config.transformation == "vmap" else 1),
        )
        if call.takes_dataset
        else count
    )
    factories = _make_arg_factories(config.family_name, family, count, seed)
    p, *args = (
        jnp.asarray(factories[name](), jnp.float32) for name in ["p", *call.arg_names.split()]
    )
    function = _apply_transformation(
        config.transformation, functools.partial(call.function, family), call.takes_dataset
    )
    timings = measure_median_times(
        {"function": (function, tuple(args)), "psi": (_get_jitted_psi(family), (p,))},
        _SECONDS_PER_CONFIG,
    )
    seconds, first_call_seconds, result = timings["function"]
    finite_fraction = min(np.isfinite(x).mean() for x in jax.tree.leaves(result))
    return Cost(
        seconds, seconds / timings["psi"].seconds, first_call_seconds, float(finite_fraction)
    )


def generate_jobs(use_all_configs: bool) -> Iterator[tuple[str, CallConfig]]:
    """Yields each function name and configuration, skipping "grad" where it does not apply."""
    for name, config in itertools.product(
        API_CALLS, ALL_CONFIGS if use_all_configs else DEFAULT_CONFIGS
    ):
        if config.transformation != "grad" or API_CALLS[name].differentiable:
            yield name, config
