"""The change of variable that keeps data far from the origin accurate."""

from typing import NamedTuple

from jax import Array

from infogeo_jax._jax.types import ArrayFn, Numeric


def _return_unchanged(x: Array) -> Array:
    return x


class Recentering(NamedTuple):
    """A shift, reflection or scaling of the observations that maps a family onto itself.

    If x follows the member θ, then ``observation(x)`` follows ``forward(θ)``. The ``recenter``
    function of a ``Family`` returns one, so that data far from the origin do not lose precision
    to cancellation. Each map defaults to the identity.

    Args:
        observation: Maps one observation, of shape ``event_shape``, to the centered observation.
        forward: An affine map from θ, of shape ``(d,)``, to the centered θ.
        backward: The inverse of ``forward``.
        log_jacobian: The scalar log of the factor by which ``observation`` multiplies volumes. It
            is 0 except for a scaling.

    Examples:
        For a normal with unit variance, θ is the mean, so it shifts with the observations:

        >>> shift = ig.Recentering(lambda x: x - 100, lambda t: t - 100, lambda t: t + 100)
        >>> shift.observation(101.5), shift.backward(0.5)
        (1.5, 100.5)
    """

    observation: ArrayFn = _return_unchanged
    forward: ArrayFn = _return_unchanged
    backward: ArrayFn = _return_unchanged
    log_jacobian: Numeric = 0.0


IDENTITY_RECENTERING = Recentering()
