"""Every public function and class documents its arguments, its result and an example."""

import dataclasses
import inspect
import re

import pytest

import infogeo_jax as ig

PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ig, ig.families, ig.special, ig.solvers, ig.plot, ig.interop)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
} | {
    f"Family.{name}": getattr(ig.Family, name)
    for name in ("from_statistics", "from_params", "to_params", "replace")
}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_is_complete(name):
    public_object = PUBLIC_OBJECTS[name]
    docstring = inspect.getdoc(public_object)
    assert re.search(r"^Examples:\n(.*\n)*? +>>> ", docstring, re.MULTILINE)
    if inspect.isfunction(public_object):
        assert "\nReturns:\n" in docstring
    if public_object is ig.Status:
        parameter_names = [status.name for status in ig.Status]
    elif dataclasses.is_dataclass(public_object):
        parameter_names = [field.name for field in dataclasses.fields(public_object)]
    else:
        parameter_names = inspect.signature(public_object).parameters.keys() - {"self"}
    documented_names = re.findall(r"^    \**(\w+):", docstring, re.MULTILINE)
    assert set(parameter_names) <= set(documented_names)
