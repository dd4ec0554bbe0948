"""Settings for the tests and for the examples in docstrings."""

import gc
import os
from pathlib import Path

# Compilation is most of the tests' time. These are environment variables so that subprocesses
# inherit them and a developer can override them, and JAX reads them when it is imported.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / "build/jax-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")

import jax
import jax.numpy as jnp
import optax
import pytest

import infogeo_jax as ig

jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing allocates many long-lived objects, which the default threshold would rescan too often.
gc.set_threshold(100_000)


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem):
        item.add_marker(pytest.mark.thorough)


@pytest.fixture(autouse=True)
def _set_doctest_namespace(doctest_namespace):
    doctest_namespace.update(ig=ig, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture(autouse=True, scope="module")
def _enable_optimizations_if_marked(request):
    """Compiles a module marked ``optimized``, and its subprocesses, as a user's program is."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.node.get_closest_marker("optimized"):
            jax.clear_caches()
            jax.config.update("jax_disable_most_optimizations", False)
            monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "false")
        yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs(request):
    """A whole run's programs would exceed Linux's limit on memory maps. The doctests have few."""
    yield
    if request.path.name.startswith("test_"):
        jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test once with x64 disabled and once with it enabled."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param
