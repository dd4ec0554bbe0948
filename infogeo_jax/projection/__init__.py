"""The m- and e-projections, the sources that they project and the sets that they project onto."""
