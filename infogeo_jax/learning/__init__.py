"""Maximum-likelihood fits, regression, mixtures, clustering and natural gradients."""
