"""Analysis of a function of one scalar, to find where it is not smooth."""
