"""Samplers of standard parameters, for far, close and saturated points."""

import abc
import dataclasses

import numpy as np

from benchmarks.divergences.references import Params

REGIMES = ("far", "close", "saturated")
_CLOSE_STEP = 1e-4
# Saturation multiplies a concentration, or the ratio of a mean to its scale, by this factor.
_SATURATION_FACTOR = 1e4
# Saturation adds this to one logit, after which the other classes hold less than 1e-15 of the mass.
_SATURATION_LOGIT = 50


class Sampler(abc.ABC):
    """Samples the standard parameters of one kind of distribution."""

    # The separation of saturated points, which puts them about a standard deviation apart.
    saturated_step = 1.0

    @abc.abstractmethod
    def sample_points(self, rng: np.random.Generator, count: int, is_saturated: bool) -> Params:
        """Samples ``count`` independent points."""

    @abc.abstractmethod
    def perturb_points(self, rng: np.random.Generator, points: Params, step: float) -> Params:
        """Adds noise of the relative size ``step`` to each point."""

    def sample_pairs(
        self, rng: np.random.Generator, count: int, regime: str, is_table: bool
    ) -> tuple[Params, Params]:
        """Samples p and q. If ``is_table``, every p is in the ``regime`` with every q."""
        if regime == "far":
            return self.sample_points(rng, count, False), self.sample_points(rng, count, False)
        centers = self.sample_points(rng, 1 if is_table else count, regime == "saturated")
        centers = {name: np.broadcast_to(x, (count, *x.shape[1:])) for name, x in centers.items()}
        step = _CLOSE_STEP if regime == "close" else self.saturated_step
        p = self.perturb_points(rng, centers, step) if is_table else centers
        return p, self.perturb_points(rng, centers, step)


@dataclasses.dataclass
class PositiveSampler(Sampler):
    """Samples the parameters ``names``, each of shape ``shape``, log-uniformly from 0.1 to 100."""

    names: tuple[str, ...]
    shape: tuple[int, ...] = ()
    saturated_step = _SATURATION_FACTOR**-0.5

    def sample_points(self, rng: np.random.Generator, count: int, is_saturated: bool) -> Params:
        factor = _SATURATION_FACTOR if is_saturated else 1
        return {x: factor * 10 ** rng.uniform(-1, 2, (count, *self.shape)) for x in self.names}

    def perturb_points(self, rng: np.random.Generator, points: Params, step: float) -> Params:
        return {name: x * np.exp(step * rng.normal(size=x.shape)) for name, x in points.items()}


@dataclasses.dataclass
class NormalSampler(Sampler):
    """Samples ``loc`` and ``scale`` of shape ``shape``, with scales from 0.1 to 10."""

    shape: tuple[int, ...] = ()

    def sample_points(self, rng: np.random.Generator, count: int, is_saturated: bool) -> Params:
        scale = 10 ** rng.uniform(-1, 1, (count, *self.shape))
        factor = _SATURATION_FACTOR if is_saturated else 1
        return {"loc": factor * scale * rng.normal(size=scale.shape), "scale": scale}

    def perturb_points(self, rng: np.random.Generator, points: Params, step: float) -> Params:
        loc, scale = points["loc"], points["scale"]
        noise = step * rng.normal(size=(2, *loc.shape))
        return {"loc": loc + scale * noise[0], "scale": scale * np.exp(noise[1])}


@dataclasses.dataclass
class MultivariateNormalSampler(Sampler):
    """Samples ``loc`` and ``scale_tril`` in ``dim`` dimensions."""

    dim: int

    def sample_points(self, rng: np.random.Generator, count: int, is_saturated: bool) -> Params:
        factor = _SATURATION_FACTOR if is_saturated else 1
        loc = factor * rng.normal(size=(count, self.dim))
        identities = np.broadcast_to(np.eye(self.dim), (count, self.dim, self.dim))
        return self.perturb_points(rng, {"loc": loc, "scale_tril": identities}, 1)

    def perturb_points(self, rng: np.random.Generator, points: Params, step: float) -> Params:
        loc, scale_tril = points["loc"], points["scale_tril"]
        noise = step * rng.normal(size=scale_tril.shape) / self.dim**0.5
        return {
            "loc": loc + step * rng.normal(size=loc.shape),
            "scale_tril": scale_tril @ (np.tril(noise, -1) + np.eye(self.dim) * np.exp(noise)),
        }


@dataclasses.dataclass
class LogitSampler(Sampler):
    """Samples ``class_count`` logits. If ``is_masked``, every tenth is −inf."""

    class_count: int
    is_masked: bool = False

    def sample_points(self, rng: np.random.Generator, count: int, is_saturated: bool) -> Params:
        logits = 3 * rng.standard_normal((count, self.class_count), np.float32)
        if is_saturated:
            logits[np.arange(count), logits.argmax(1)] += _SATURATION_LOGIT
        if self.is_masked:
            is_selected = np.arange(self.class_count) % 10 == 0
            logits[is_selected & (logits < _SATURATION_LOGIT)] = -np.inf
        return {"logits": logits}

    def perturb_points(self, rng: np.random.Generator, points: Params, step: float) -> Params:
        logits = points["logits"]
        return {"logits": logits + step * rng.standard_normal(logits.shape, np.float32)}
