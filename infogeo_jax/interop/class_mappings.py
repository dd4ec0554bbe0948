"""The NumPyro and distrax classes that correspond to each built-in family.

Where a package offers several parameterizations, the table names the one that rounding harms least:
logits, since a probability near 1 loses its complement, and a Cholesky factor, since a covariance
has the square of its condition number.
"""

from typing import NamedTuple


class ClassMapping(NamedTuple):
    """One built-in family and its distribution classes.

    Attributes:
        family_name: The name of the constructor in ``ig.families``.
        numpyro_class: The name of the class in ``numpyro.distributions``.
        distrax_class: The name of the class in ``distrax``, or None if there is none.
        param_names: The standard parameters. All three libraries use the same names, except for
            those in ``DISTRAX_PARAM_NAMES``.
        has_size: Whether the family's constructor takes a dimension or a number of classes.
        fixed_param: The parameter that the family's constructor takes after any size, and that is
            therefore not part of θ.
    """

    family_name: str
    numpyro_class: str
    distrax_class: str | None
    param_names: tuple[str, ...]
    has_size: bool = False
    fixed_param: str | None = None


CLASS_MAPPINGS = [
    ClassMapping("normal", "Normal", "Normal", ("loc", "scale")),
    ClassMapping(
        "multivariate_normal",
        "MultivariateNormal",
        "MultivariateNormalTri",
        ("loc", "scale_tril"),
        has_size=True,
    ),
    ClassMapping("bernoulli", "BernoulliLogits", "Bernoulli", ("logits",)),
    ClassMapping("binomial", "BinomialLogits", None, ("logits",), fixed_param="total_count"),
    ClassMapping("categorical", "CategoricalLogits", "Categorical", ("logits",), has_size=True),
    ClassMapping(
        "multinomial",
        "MultinomialLogits",
        "Multinomial",
        ("logits",),
        has_size=True,
        fixed_param="total_count",
    ),
    ClassMapping("poisson", "Poisson", None, ("rate",)),
    ClassMapping("exponential", "Exponential", None, ("rate",)),
    ClassMapping("geometric", "GeometricLogits", None, ("logits",)),
    ClassMapping(
        "negative_binomial", "NegativeBinomialLogits", None, ("logits",), fixed_param="total_count"
    ),
    ClassMapping("chi_square", "Chi2", None, ("df",)),
    ClassMapping("gamma", "Gamma", "Gamma", ("concentration", "rate")),
    ClassMapping("inverse_gamma", "InverseGamma", None, ("concentration", "rate")),
    ClassMapping("beta", "Beta", "Beta", ("concentration1", "concentration0")),
    ClassMapping("dirichlet", "Dirichlet", "Dirichlet", ("concentration",), has_size=True),
    ClassMapping("von_mises", "VonMises", "VonMises", ("loc", "concentration")),
    ClassMapping("log_normal", "LogNormal", None, ("loc", "scale")),
    ClassMapping("weibull", "Weibull", None, ("scale",), fixed_param="concentration"),
    ClassMapping("pareto", "Pareto", None, ("alpha",), fixed_param="scale"),
    ClassMapping("laplace", "Laplace", "Laplace", ("scale",), fixed_param="loc"),
    ClassMapping("wishart", "Wishart", None, ("concentration", "scale_tril"), has_size=True),
    ClassMapping(
        "inverse_wishart", "InverseWishart", None, ("concentration", "scale_tril"), has_size=True
    ),
]

# The standard parameters that distrax names differently.
DISTRAX_PARAM_NAMES = {
    "concentration1": "alpha",
    "concentration0": "beta",
    "scale_tril": "scale_tri",
}
