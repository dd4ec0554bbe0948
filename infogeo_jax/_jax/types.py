"""Named types that the whole package shares."""

from collections.abc import Callable
from typing import Any

import chex
import numpy as np
from jax import Array

# An arbitrary pytree. A type checker cannot describe one, since any class can be registered.
type PyTree = Any
# An array as a user passes it: a JAX or NumPy array, a number, nested lists or a pandas object.
# `as_array` converts it, and raises a `TypeError` for anything else.
type ArrayInput = Any

type AnyArray = Array | np.ndarray
type BoolLike = Array | bool
type Numeric = Array | float
type Shape = tuple[int, ...]
type PRNGKey = chex.PRNGKey
type PyTreeDef = chex.PyTreeDef

type ArrayFn = Callable[[Array], Array]
