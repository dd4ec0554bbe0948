"""Projections and their gradients against optimistix, and raking against Sinkhorn's algorithm."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array
from jax.typing import DTypeLike
from ott.geometry.geometry import Geometry
from ott.problems.linear.linear_problem import LinearProblem
from ott.solvers.linear.sinkhorn import Sinkhorn
from scipy import special

import infogeo_jax as ig
from benchmarks.harness import LIBRARY, Benchmark, Implementation, SpecTuple

_BALL_RADIUS = 0.1
_TOLERANCE, _SINKHORN_TOLERANCE = 1e-5, 1e-6

Solver = optx.AbstractMinimiser | optx.AbstractRootFinder
DualFunction = Callable[[Array, tuple[Array, ...]], Array]


class ProjectionProblem(NamedTuple):
    """Two functions that map ``args`` (the source, then the arrays that define the set) to θ."""

    project_with_library: Callable[..., Array]
    project_with_optimistix: Callable[..., Array]  # Takes a solver as its first argument.
    args: tuple[np.ndarray, ...]


def _solve_dual(
    solver: Solver,
    objective: DualFunction,
    residual: DualFunction,
    initial_guess: Array,
    args: tuple[Array, ...],
    **options: float,
) -> Array:
    """Minimizes ``objective`` if ``solver`` is a minimizer, or finds a root of ``residual``."""
    if isinstance(solver, optx.AbstractMinimiser):
        return optx.minimise(objective, solver, initial_guess, args, throw=False).value
    return optx.root_find(residual, solver, initial_guess, args, options, throw=False).value


def make_constraint_problem(
    batch_size: int, seed: int, class_count: int = 32, constraint_count: int = 4
) -> ProjectionProblem:
    """Returns the e-projection of categoricals onto random linear constraints on the mean."""
    rng = np.random.default_rng(seed)
    logits, other_logits = rng.normal(size=(2, batch_size, class_count))
    matrix, family = (
        rng.normal(size=(constraint_count, class_count)),
        ig.families.categorical(class_count),
    )

    def project_with_library(logits: Array, target: Array, matrix: Array) -> Array:
        return ig.e_project(family, logits, ig.MeanConstraints(matrix, target)).theta

    def evaluate_dual(multipliers: Array, args: tuple[Array, ...]) -> Array:
        logits, target, matrix = args
        return jax.nn.logsumexp(logits + multipliers @ matrix) - multipliers @ target

    def project_with_optimistix(
        solver: Solver, logits: Array, target: Array, matrix: Array
    ) -> Array:
        def solve_multipliers(logits: Array, target: Array) -> Array:
            args = (logits, target, matrix)
            return _solve_dual(
                solver, evaluate_dual, jax.grad(evaluate_dual), jnp.zeros_like(target), args
            )

        return logits + jax.vmap(solve_multipliers)(logits, target) @ matrix

    # The targets are close enough to the sources for optimistix's undamped Newton to converge.
    return ProjectionProblem(
        project_with_library,
        project_with_optimistix,
        (logits, special.softmax((logits + other_logits) / 2, 1) @ matrix.T, matrix),
    )


def make_kl_ball_problem(batch_size: int, seed: int, dim: int = 8) -> ProjectionProblem:
    """Returns the e-projection of diagonal normals onto KL balls with random centers."""
    rng = np.random.default_rng(seed)
    family = ig.independent(ig.families.normal(), dim)
    loc, log_variance = rng.normal(size=(2, 2, batch_size, dim))
    points = np.asarray(family.from_params(loc=loc, scale=np.exp(log_variance / 2)))

    def project_with_library(source: Array, center: Array) -> Array:
        return ig.e_project(family, source, ig.KLBall(center, _BALL_RADIUS)).theta

    def interpolate_theta(log_multiplier: Array, source: Array, center: Array) -> Array:
        return center + jax.nn.sigmoid(-log_multiplier) * (source - center)

    def compute_kl(p: Array, q: Array) -> Array:
        variance_ratio, mean_difference = (
            q[1::2] / p[1::2],
            (p[::2] / p[1::2] - q[::2] / q[1::2]) / 2,
        )
        return jnp.sum(
            (variance_ratio - 1 - jnp.log(variance_ratio)) / 2 - mean_difference**2 * q[1::2]
        )

    def evaluate_dual(log_multiplier: Array, args: tuple[Array, ...]) -> Array:
        q = interpolate_theta(log_multiplier, *args)
        return jnp.exp(log_multiplier) * (_BALL_RADIUS - compute_kl(q, args[1])) - compute_kl(
            q, args[0]
        )

    def evaluate_residual(log_multiplier: Array, args: tuple[Array, ...]) -> Array:
        return jnp.log(compute_kl(interpolate_theta(log_multiplier, *args), args[1]) / _BALL_RADIUS)

    def project_with_optimistix(solver: Solver, source: Array, center: Array) -> Array:
        def project_point(*args: Array) -> Array:
            # Initialize from a quadratic approximation of the KL. Newton's method diverges from 0.
            initial_guess = jnp.log(compute_kl(*args) / _BALL_RADIUS) / 2
            log_multiplier = _solve_dual(
                solver, evaluate_dual, evaluate_residual, initial_guess, args, lower=-5.0, upper=7.0
            )
            return interpolate_theta(log_multiplier, *args)

        return jax.vmap(project_point)(source, center)

    return ProjectionProblem(project_with_library, project_with_optimistix, tuple(points))


def _wrap_with_vjp(project_source: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """Returns a function of ``(cotangent, source, *set_args)`` that gives θ and its VJP."""

    def compute_value_and_vjp(
        cotangent: Array, source: Array, *set_args: Array
    ) -> tuple[Array, Array]:
        theta, pullback = jax.vjp(lambda source: project_source(source, *set_args), source)
        return theta, pullback(cotangent)[0]

    return compute_value_and_vjp


def _cast_arguments(arrays: tuple[np.ndarray, ...], dtype: DTypeLike) -> tuple[Array, ...]:
    """Rounds ``arrays`` to float32 and casts to ``dtype``, so both precisions get equal inputs."""
    with jax.enable_x64(True):
        return tuple(jnp.asarray(x.astype(np.float32), dtype) for x in arrays)


def _prepare_gradient_benchmark(
    problem: ProjectionProblem, seed: int
) -> tuple[tuple[np.ndarray, ...], Implementation, np.ndarray]:
    """Returns the arguments, the library's implementation, and a float64 reference θ and VJP."""
    args = (np.random.default_rng([seed, 1]).normal(size=problem.args[0].shape), *problem.args)
    with jax.enable_x64(True):
        compute_reference = _wrap_with_vjp(
            functools.partial(problem.project_with_optimistix, optx.Newton(1e-12, 1e-12))
        )
        reference = np.asarray(jax.jit(compute_reference)(*_cast_arguments(args, np.float64)))
    return (
        args,
        Implementation(
            _wrap_with_vjp(problem.project_with_library), _cast_arguments(args, np.float32)
        ),
        reference,
    )


def build_optimistix_benchmark(
    make_problem: Callable[[int], ProjectionProblem], seed: int
) -> Benchmark:
    """Compares a projection and its gradient with three optimistix solver configurations."""
    problem = make_problem(seed)
    args, library, reference = _prepare_gradient_benchmark(problem, seed)
    implementations = {LIBRARY: library}
    for name, solver, dtype in [
        ("optimistix Newton", optx.Newton(_TOLERANCE, _TOLERANCE), np.float32),
        ("optimistix Newton, float64", optx.Newton(_TOLERANCE, _TOLERANCE), np.float64),
        ("optimistix BFGS, float64", optx.BFGS(1e-8, 1e-8), np.float64),
    ]:
        baseline = _wrap_with_vjp(functools.partial(problem.project_with_optimistix, solver))
        implementations[name] = Implementation(baseline, _cast_arguments(args, dtype))
    return Benchmark(implementations, reference, 1, _TOLERANCE)


def build_gradient_overhead_benchmark(
    make_problem: Callable[[int], ProjectionProblem], seed: int
) -> Benchmark:
    """Compares a projection and its gradient with the forward pass alone."""
    problem = make_problem(seed)
    _, library, reference = _prepare_gradient_benchmark(problem, seed)
    implementations = {
        LIBRARY: Implementation(library.function, library.args, lambda result: result[0]),
        "ours, no gradient": Implementation(problem.project_with_library, library.args[1:]),
    }
    return Benchmark(implementations, reference[0], 1)


def build_raking_benchmark(kind: str, table_size: int, seed: int) -> Benchmark:
    """Compares raking a square table with Sinkhorn. The error is measured on the marginals."""
    rng = np.random.default_rng(seed)
    x, y = np.sort(rng.uniform(size=(2, table_size)))
    negative_log10_table = {
        "banded": 20 * np.abs(x[:, None] - y),
        "gaussian": 20 * (x[:, None] - y) ** 2,
        "scattered": rng.uniform(0, 20, (table_size, table_size)),
        "easy": rng.uniform(0, 1, (table_size, table_size)),
    }[kind]
    marginals = rng.dirichlet(np.full(table_size, 5.0), 2)
    args, family = (
        (-np.log(10) * negative_log10_table, *marginals),
        ig.families.categorical(table_size**2),
    )

    def compute_marginals(probabilities: Array) -> tuple[Array, Array]:
        table = probabilities.reshape(table_size, table_size)
        return table.sum(1), table.sum(0)

    def rake_with_library(log_table: Array, *targets: Array) -> Array:
        return ig.e_project(
            family, log_table.ravel(), ig.MeanConstraints(compute_marginals, targets)
        ).theta

    def rake_with_sinkhorn(
        lse_mode: bool, log_table: Array, row_sums: Array, column_sums: Array
    ) -> Array:
        geometry = Geometry(-log_table, epsilon=1.0)
        if not lse_mode:
            geometry = Geometry(kernel_matrix=jnp.exp(log_table), epsilon=1.0)
        solver = Sinkhorn(lse_mode=lse_mode, threshold=_SINKHORN_TOLERANCE, max_iterations=100_000)
        result = solver(LinearProblem(geometry, row_sums, column_sums))
        return log_table + result.f[:, None] + result.g[None]

    def extract_marginals(log_table: Array) -> np.ndarray:
        return np.stack(compute_marginals(special.softmax(np.asarray(log_table, np.float64))))

    implementations = {
        LIBRARY: Implementation(
            rake_with_library, _cast_arguments(args, np.float32), extract_marginals
        )
    }
    for name, lse_mode in [("ott Sinkhorn", True), ("ott Sinkhorn, kernel mode", False)]:
        implementations[name] = Implementation(
            functools.partial(rake_with_sinkhorn, lse_mode),
            implementations[LIBRARY].args,
            extract_marginals,
        )
    return Benchmark(implementations, marginals, 1, _TOLERANCE)


def list_benchmarks(scale: int) -> list[SpecTuple]:
    """Lists the projection benchmarks, with problem sizes multiplied by ``scale``."""
    batch_size, table_size = scale * 4096, round(256 * scale**0.5)
    problem_factories = {
        "categorical(32) under 4 constraints": functools.partial(
            make_constraint_problem, batch_size
        ),
        "normals(8) into a ball": functools.partial(make_kl_ball_problem, batch_size),
    }
    return [
        *(
            (
                f"e_project and gradient, {name} {batch_size}",
                target_speedup,
                functools.partial(build_benchmark, make_problem),
            )
            for name, make_problem in problem_factories.items()
            for target_speedup, build_benchmark in [
                (2, build_optimistix_benchmark),
                (0.5, build_gradient_overhead_benchmark),
            ]
        ),
        *(
            (
                f"raking {table_size}x{table_size}, {kind}",
                target_speedup,
                functools.partial(build_raking_benchmark, kind, table_size),
            )
            for kind, target_speedup in [
                ("banded", 2),
                ("gaussian", 2),
                ("scattered", 2),
                ("easy", 0),
            ]
        ),
    ]
