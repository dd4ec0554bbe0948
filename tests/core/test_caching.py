"""No cache returns the result of another family, or of an earlier state of a closure."""

import dataclasses
import functools
import gc
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial

import infogeo_jax as ig
from tests.exact import assert_close

SCALE = 1.0


def read_global_scale():
    return SCALE


def read_closure_variable():
    scale = 1.0

    def set_scale(value):
        nonlocal scale
        scale = value

    return lambda theta: scale * theta[0] ** 2, set_scale


def read_global_through_helper():
    return lambda theta: read_global_scale() * theta[0] ** 2, lambda x: globals().update(SCALE=x)


def read_item(container):
    def set_scale(value):
        container[0] = value

    holder = types.SimpleNamespace(container=container)
    return lambda theta: holder.container[0] * theta[0] ** 2, set_scale


def read_array_through_helper():
    array = np.ones(1)

    def multiply_array(theta):
        return jnp.asarray(array) * theta

    return lambda theta: theta @ multiply_array(theta), array.fill


def read_module_attribute():
    config = types.ModuleType("config")
    config.scale = 1.0
    return lambda theta: config.scale * theta[0] ** 2, functools.partial(setattr, config, "scale")


def read_instance_attribute(select_function, is_class_attribute=False):
    class Model:
        scale = 1.0

        def __call__(self, theta):
            return self.scale * theta[0] ** 2

    model = Model()
    owner = Model if is_class_attribute else model
    return select_function(model), functools.partial(setattr, owner, "scale")


def read_through(wrap_function):
    psi, set_scale = read_closure_variable()
    return wrap_function(psi), set_scale


STATEFUL_FUNCTIONS = {
    "closure": read_closure_variable,
    "global": read_global_through_helper,
    "list": lambda: read_item([1.0]),
    "dict": lambda: read_item({0: 1.0}),
    "series": lambda: read_item(pd.Series([1.0])),
    "array": read_array_through_helper,
    "module": read_module_attribute,
    "instance": lambda: read_instance_attribute(lambda model: model),
    "method": lambda: read_instance_attribute(lambda model: model.__call__),
    "class": lambda: read_instance_attribute(lambda model: model, is_class_attribute=True),
    "partial": lambda: read_through(functools.partial),
    "Partial": lambda: read_through(Partial),
    "equinox": lambda: read_through(eqx.nn.Lambda),
    "named_call": lambda: read_through(jax.named_call),
    "jit": lambda: read_through(lambda psi: lambda theta: jax.jit(lambda t: psi(t))(theta)),
}


@pytest.mark.parametrize("name", STATEFUL_FUNCTIONS)
def test_new_family_reads_current_values(name):
    psi, set_scale = STATEFUL_FUNCTIONS[name]()
    structures = []
    for scale in (1.0, 2.0, 1.0):
        set_scale(scale)
        family = ig.Family(psi, [0.0], check_reference=False)
        assert_close(ig.log_partition(family, [3.0]), 9 * scale)
        structures.append(jax.tree.structure(family))
    assert structures[0] == structures[2] != structures[1]


def test_late_trace_does_not_corrupt_the_cache_of_the_earlier_state():
    psi, set_scale = read_closure_variable()
    family = ig.Family(psi, [0.0])
    set_scale(2.0)
    ig.log_partition(family, [3.0])
    set_scale(1.0)
    assert_close(ig.log_partition(ig.Family(psi, [0.0]), [3.0]), 9)


def test_derived_families_read_current_values():
    def compute_statistic(x):
        return scale * x

    def embed(u):
        return scale * u

    points = np.zeros(2)
    for scale in (1.0, 2.0):
        points[1] = scale
        family = ig.Family.from_statistics(compute_statistic, ig.Finite(points))
        derived = ig.independent(ig.restricted(family, embed, [0.0]), 1)
        points[1] = np.nan
        assert_close(ig.log_partition(derived, [1.0]), np.logaddexp(0, scale**3))


@pytest.mark.thorough
def test_source_and_set_read_current_values():
    def compute_log_density(x):
        return scale * x

    def apply_linear(eta):
        return scale * eta

    family = ig.families.bernoulli()
    source = ig.Density(compute_log_density, ig.Finite([0, 1]))
    constraints = ig.MeanConstraints(apply_linear, [0.25])
    for scale in (1.0, 2.0):
        assert_close(ig.m_project(family, source).theta, [scale])
        assert_close(ig.e_project(family, [0.0], constraints).theta, [-np.log(4 * scale - 1)])


class TypedConstant(eqx.Module):
    value: object = eqx.field(static=True)

    def __call__(self, theta):
        return len(repr(self.value)) * theta[0] ** 2


@dataclasses.dataclass(frozen=True)
class HashableConstant:
    value: object

    def __call__(self, theta):
        return len(repr(self.value)) * theta[0] ** 2


@pytest.mark.parametrize("constructor", [TypedConstant, HashableConstant])
def test_equal_values_of_different_types_are_different_keys(constructor):
    for value in (1, 1.0, True, 0.0, -0.0):
        family = ig.Family(constructor(value), [0.0], name="same", check_reference=False)
        assert ig.log_partition(family, [1.0]) == len(repr(value))
        del family
        gc.collect(0)


def test_equal_families_compile_once(caplog):
    calls, counts, call_count = [], {"psi": 0}, 0

    def compute_psi(weights, theta):
        nonlocal call_count
        calls.append(None)
        counts["psi"] += 1
        call_count += 1
        return weights @ jnp.exp(theta)

    def evaluate_families(value):
        network = eqx.nn.MLP("scalar", 1, 2, 1, key=jax.random.key(int(value)))
        for family in (
            ig.families.gamma(),
            ig.families.pareto(value),
            ig.Family(Partial(compute_psi, np.array([value])), [value]),
            ig.product(ig.Family.from_statistics(network, ig.Finite([0.0, value]))),
        ):
            ig.log_partition(family, family.reference)

    evaluate_families(1.0)
    with jax.log_compiles():
        evaluate_families(2.0)
    assert "Compiling" not in caplog.text
