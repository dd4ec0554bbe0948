"""Reference distributions that SciPy lacks or parameterizes differently, built from SciPy's."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy import special, stats


def _make_distribution(logpdf, sample_values, entropy, **attributes):
    def rvs(size, random_state):
        return sample_values(size, np.random.default_rng(random_state))

    return SimpleNamespace(logpdf=logpdf, rvs=rvs, entropy=lambda: entropy, **attributes)


def make_conway_maxwell_poisson(rate, dispersion):
    x = np.arange(400)
    probs = special.softmax(x * np.log(rate) - dispersion * special.gammaln(x + 1))
    return stats.rv_discrete(values=(x, probs))


def make_continuous_bernoulli(logits):
    truncated_exponential = stats.truncexpon(abs(logits), scale=1 / abs(logits))

    def reflect_sample(x):
        return 1 - x if logits > 0 else x

    return _make_distribution(
        lambda x: truncated_exponential.logpdf(reflect_sample(x)),
        lambda count, rng: reflect_sample(truncated_exponential.rvs(count, rng)),
        truncated_exponential.entropy(),
    )


def make_von_mises(loc, concentration):
    reference = stats.vonmises(concentration, loc)
    return _make_distribution(
        reference.logpdf,
        lambda count, rng: np.angle(np.exp(1j * reference.rvs(count, rng))),
        reference.entropy(),
    )


def make_complex_normal(loc, covariance_matrix):
    real, imaginary = np.moveaxis(covariance_matrix, -1, 0) / 2
    reference = stats.multivariate_normal(
        loc.T.ravel(), np.block([[real, -imaginary], [imaginary, real]])
    )
    return _make_distribution(
        lambda z: reference.logpdf(z.T.ravel()),
        lambda count, rng: reference.rvs(count, rng).reshape(count, 2, -1).mT,
        reference.entropy(),
    )


def make_generalized_dirichlet(concentration1, concentration0):
    stick_fractions = stats.beta(concentration1, concentration0)

    def logpdf(x):
        return stick_fractions.logpdf([x[0], x[1] / (x[1] + x[2])]).sum() - np.log(x[1] + x[2])

    def sample_values(count, rng):
        a, b = stick_fractions.rvs((count, 2), rng).T
        return np.stack([a, (1 - a) * b, (1 - a) * (1 - b)], 1)

    mean_log_remainder = special.digamma(concentration0) - special.digamma(
        concentration1 + concentration0
    )
    return _make_distribution(
        logpdf, sample_values, stick_fractions.entropy().sum() + mean_log_remainder[0]
    )


def _compute_mean_logdet(concentration, scale_matrix):
    """Returns E[log det X] for a Wishart-distributed matrix X."""
    half_degrees = (concentration - np.arange(len(scale_matrix))) / 2
    return special.digamma(half_degrees).sum() + np.linalg.slogdet(2 * scale_matrix)[1]


def make_matrix_distribution(scipy_distribution, concentration, scale_matrix):
    reference = scipy_distribution(float(concentration), scale_matrix)
    if scipy_distribution is stats.wishart:
        return reference
    rate = np.linalg.inv(scale_matrix)
    entropy = stats.wishart(float(concentration), rate).entropy()
    entropy -= (len(rate) + 1) * _compute_mean_logdet(concentration, rate)
    return _make_distribution(reference.logpdf, reference.rvs, entropy)


def make_normal_gamma(loc, mean_precision, concentration, rate):
    precision = stats.gamma(concentration, scale=1 / rate)

    def make_conditional(tau):
        return stats.norm(loc, (mean_precision * tau) ** -0.5)

    def sample_values(count, rng):
        tau = precision.rvs(count, rng)
        return np.stack([make_conditional(tau).rvs(count, rng), tau], 1)

    entropy = (
        precision.entropy()
        + make_conditional(np.exp(special.digamma(concentration)) / rate).entropy()
    )
    return _make_distribution(
        lambda x: precision.logpdf(x[1]) + make_conditional(x[1]).logpdf(x[0]),
        sample_values,
        entropy,
    )


def make_normal_inverse_wishart(loc, mean_precision, concentration, scale_matrix):
    prior = make_matrix_distribution(stats.invwishart, concentration, scale_matrix)

    def logpdf(x):
        mean = stats.multivariate_normal(loc, x[1:] / mean_precision)
        return prior.logpdf(x[1:]) + mean.logpdf(x[0])

    def sample_values(count, rng):
        covariance = prior.rvs(count, rng)
        noise = np.linalg.cholesky(covariance / mean_precision) @ rng.normal(
            size=(count, loc.size, 1)
        )
        return np.concatenate([loc + noise.mT, covariance], 1)

    entropy = prior.entropy() + loc.size * stats.norm(0, mean_precision**-0.5).entropy()
    return _make_distribution(
        logpdf,
        sample_values,
        entropy - _compute_mean_logdet(concentration, np.linalg.inv(scale_matrix)) / 2,
    )


def enumerate_ising_states(edges, spin_count):
    spins = np.array(list(itertools.product([-1, 1], repeat=spin_count)))
    return spins, np.column_stack([spins, *(spins[:, i] * spins[:, j] for i, j in edges)])


def make_ising(edges, field, coupling):
    spins, statistics = enumerate_ising_states(edges, len(field))
    probs = special.softmax(statistics @ np.r_[field, coupling])
    return _make_distribution(
        lambda s: np.log(probs[(spins == s).all(1)][0]),
        lambda count, rng: rng.choice(spins, count, p=probs),
        stats.entropy(probs),
    )
