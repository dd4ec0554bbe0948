"""Newton's method, a line search and a domain safeguard, as optax transformations."""

from infogeo_jax.solvers.line_search import scale_by_line_search, scale_into_domain
from infogeo_jax.solvers.newton import newton, scale_by_newton

__all__ = ["newton", "scale_by_line_search", "scale_by_newton", "scale_into_domain"]
