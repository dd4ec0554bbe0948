"""Points that are given as ``Params``: their operands, their shapes and their conversion to θ."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.arrays import as_array
from infogeo_jax._jax.masked_autodiff import (
    attach_nan_derivative,
    replace_value,
    substitute_invalid_primal,
)
from infogeo_jax._jax.types import AnyArray, ArrayInput, PyTree, Shape
from infogeo_jax.core import domain
from infogeo_jax.core.definition import FamilyDefinition, FrozenShapes
from infogeo_jax.core.operands import Operand, ValidationMode, check_shapes
from infogeo_jax.core.params import Params, drop_alternatives
from infogeo_jax.core.validation import validate_operand

# The operands in these modes are natural parameters, so a `Params` may take their place.
POINT_MODES = (ValidationMode.POINT, ValidationMode.OFFSET, ValidationMode.UNCHECKED_POINT)


def _is_shape(node: object) -> bool:
    """Returns whether ``node`` is a leaf of a pytree of shapes, whose containers are not tuples."""
    return isinstance(node, tuple)


def freeze_shapes(shapes: PyTree) -> FrozenShapes:
    """Converts a pytree of shapes, or None, to a hashable form."""
    leaves, structure = jax.tree.flatten(shapes, is_leaf=_is_shape)
    return tuple(leaves), structure


def unfreeze_shapes(frozen_shapes: FrozenShapes) -> PyTree:
    """Inverts ``freeze_shapes``."""
    leaves, structure = frozen_shapes
    return structure.unflatten(leaves)


def call_to_params(family: FamilyDefinition, theta: Array) -> dict[str, PyTree]:
    """Calls the family's ``to_params`` hook on one point, and returns plain dicts of arrays."""
    standard_params = drop_alternatives(dict(family.get_required_hook("to_params")(theta)))
    return jax.tree.map(lambda x: jnp.asarray(x, theta.dtype), standard_params)


def get_param_shapes(family: FamilyDefinition) -> Mapping[str, PyTree]:
    """Returns the unbatched shape of each standard parameter, by name.

    The shapes are those declared in ``param_shapes``, or else those that ``to_params`` returns.
    The result is empty if the family has neither.
    """
    declared_shapes = unfreeze_shapes(family._settings.param_shapes)
    if declared_shapes is not None or not family.has_hook("to_params"):
        return declared_shapes or {}
    dtype = family.compute_dtype
    with jax.enable_x64(dtype == np.float64), jax.numpy_dtype_promotion("standard"):
        types = jax.eval_shape(call_to_params, family, jax.ShapeDtypeStruct((family.dim,), dtype))
    return jax.tree.map(lambda x: x.shape, types)


def _wrap_params(standard_params: PyTree, shapes: PyTree, name: str) -> PyTree:
    """Wraps each array of ``standard_params`` in an ``Operand``, named by its path from ``name``.

    The recursion follows ``shapes``, because a list in ``standard_params`` may be either an array
    or the parameters of a product's components. A parameter that is None is dropped, and one that
    ``shapes`` does not list is a scalar.
    """
    if isinstance(shapes, Mapping) and isinstance(standard_params, Mapping):
        return {
            key: _wrap_params(value, shapes.get(key, ()), f"{name}[{key!r}]" if name else key)
            for key, value in standard_params.items()
            if value is not None
        }
    if (
        isinstance(shapes, list)
        and isinstance(standard_params, list | tuple)
        and len(standard_params) == len(shapes)
    ):
        return [
            _wrap_params(component, shapes[index], f"{name}[{index}]")
            for index, component in enumerate(standard_params)
        ]
    if not _is_shape(shapes):
        raise ValueError(f"`{name}` must have the structure {shapes}, but is {standard_params!r}.")
    return Operand(standard_params, name, shapes, ValidationMode.UNCHECKED, allow_scalar=True)


def build_param_operands(
    family: FamilyDefinition, standard_params: Mapping[str, PyTree], name: str = ""
) -> dict[str, PyTree]:
    """Checks the names of ``standard_params``, the argument ``name``, and wraps their arrays."""
    family.get_required_hook("from_params")
    shapes = get_param_shapes(family)
    # Inferred shapes list only what `to_params` returns, and `from_params` may accept other names.
    has_declared_shapes = unfreeze_shapes(family._settings.param_shapes) is not None
    if has_declared_shapes and (unknown_names := standard_params.keys() - shapes.keys()):
        raise TypeError(
            f"{family.name} has the parameters {sorted(shapes)}, not {sorted(unknown_names)}."
        )
    return _wrap_params(standard_params, shapes, name)


def _validate_batch_shape(family: FamilyDefinition, operands: PyTree) -> Shape:
    """Checks the shapes of the parameters in ``operands``, and broadcasts their leading axes."""
    specs = [operand.convert_value()[1] for operand in jax.tree.leaves(operands)]
    return check_shapes(specs, family.name)


def as_point(family: FamilyDefinition, point: ArrayInput, name: str) -> AnyArray | Params:
    """Converts the argument ``name`` to an array, or to a ``Params`` of arrays.

    Scalars in a ``Params`` are broadcast, so ``jax.tree.map`` can add a leading axis to either.
    """
    if not isinstance(point, Params):
        return as_array(point, name)
    operands = build_param_operands(family, point, name)
    _validate_batch_shape(family, operands)
    return Params(**jax.tree.map(lambda operand: operand.convert_value()[0], operands))


def get_point_shape(family: FamilyDefinition, point: ArrayInput, name: str) -> Shape:
    """Returns the shape of the θ that the argument ``name`` holds or stands for."""
    if not isinstance(point, Params):
        return as_array(point, name).shape
    return (*_validate_batch_shape(family, build_param_operands(family, point, name)), family.dim)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["standard_params"],
    meta_fields=["name", "mode", "has_rows"],
)
@dataclasses.dataclass(frozen=True)
class ParamsOperand:
    """A ``Params`` argument of a call. Its leaves are operands, and later one batch element.

    Attributes:
        standard_params: The keyword arguments of ``from_params``.
        name: The name of the argument.
        mode: How θ is validated.
        has_rows: If one batch element is a list of points, whether each leaf has that axis.
            Otherwise None.
    """

    standard_params: Mapping[str, PyTree]
    name: str
    mode: ValidationMode
    has_rows: tuple[bool, ...] | None

    @classmethod
    def from_operand(cls, family: FamilyDefinition, operand: Operand) -> "ParamsOperand":
        """Splits ``operand``, whose value is a ``Params``, into an operand for each array."""
        name = operand.name
        operands = build_param_operands(family, operand.value, name)
        if len(operand.element_shape) == 1:
            return cls(operands, name, operand.mode, None)
        batch_shape = _validate_batch_shape(family, operands)
        if not batch_shape:
            raise ValueError(
                f"`{name}` must be a list of points, but none of its parameters has a leading "
                "axis. Add one with `[None]`."
            )
        leaves, structure = jax.tree.flatten(operands)
        has_rows = []
        for leaf in leaves:
            array, _ = leaf.convert_value()
            row_axis = array.ndim - len(leaf.element_shape) - 1
            has_rows.append(row_axis >= 0 and array.shape[row_axis] == batch_shape[-1])
            if has_rows[-1]:
                leaf.element_shape = (operand.element_shape[0], *leaf.element_shape)
            if row_axis >= 0:
                leaf.value = array if has_rows[-1] else array.squeeze(row_axis)
        return cls(jax.tree.unflatten(structure, leaves), name, operand.mode, tuple(has_rows))

    def convert_to_theta(self, family: FamilyDefinition) -> "ConvertedPoint":
        """Converts and validates one batch element."""
        convert_point = functools.partial(_convert_point, family, self.mode)
        if self.has_rows is None:
            return convert_point(self.standard_params)
        axes = [0 if has_rows else None for has_rows in self.has_rows]
        in_axes = jax.tree.unflatten(jax.tree.structure(self.standard_params), axes)
        rows = jax.vmap(convert_point, in_axes=(in_axes,))(self.standard_params)
        return rows._replace(is_valid=jnp.asarray(True))


class ConvertedPoint(NamedTuple):
    """One batch element of a ``Params``, converted.

    Attributes:
        theta: θ before validation. If a parameter is θ already, this is the same object.
        point: What ``validate_operand`` returns for ``theta``.
        is_valid: Whether ``theta`` passed validation.
    """

    theta: Array
    point: Array
    is_valid: Array


def _convert_point(
    family: FamilyDefinition, mode: ValidationMode, standard_params: Mapping[str, PyTree]
) -> ConvertedPoint:
    theta = call_from_params(family, standard_params)
    leaves = jax.tree.leaves(standard_params)
    if any(theta is leaf for leaf in leaves):
        return ConvertedPoint(theta, *validate_operand(family, theta, mode))
    is_unchecked = mode is ValidationMode.UNCHECKED_POINT
    _, is_valid = validate_operand(family, theta, ValidationMode.POINT if is_unchecked else mode)
    substituted = convert_with_substitute(family, standard_params, is_valid)
    theta = replace_value(substituted, theta)
    if is_unchecked:
        # The formula validates θ itself, and attaches its NaN derivatives to θ.
        theta = attach_nan_derivative(theta, is_valid, leaves)
        return ConvertedPoint(theta, theta, jnp.asarray(True))
    point = domain.replace_infinities(family, substituted)
    return ConvertedPoint(
        theta, substitute_invalid_primal(point, is_valid, family.reference), is_valid
    )


def call_from_params(family: FamilyDefinition, standard_params: Mapping[str, PyTree]) -> Array:
    """Calls the family's ``from_params`` hook, and checks the shape of the result."""
    from_params = family.get_required_hook("from_params")
    try:
        theta = from_params(**standard_params)
    except TypeError as error:
        error.add_note(f"{family.name} has the parameters {sorted(get_param_shapes(family))}.")
        raise
    if not any(theta is leaf for leaf in jax.tree.leaves(standard_params)):
        theta = jnp.asarray(theta, family.compute_dtype)
    if theta.shape != (family.dim,):
        raise ValueError(
            f"`from_params` must return shape {(family.dim,)}, but returned {theta.shape}. "
            "If a parameter is not a scalar, give its shape in `param_shapes`."
        )
    return theta


def convert_with_substitute(
    family: FamilyDefinition, standard_params: Mapping[str, PyTree], is_valid: Array
) -> Array:
    """Calls ``from_params``. Unless ``is_valid``, it is differentiated at parameters of 1."""
    substituted_params = jax.tree.map(
        lambda x: substitute_invalid_primal(x, is_valid, jnp.ones_like(x)), standard_params
    )
    return call_from_params(family, substituted_params)
