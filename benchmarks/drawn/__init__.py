"""Small problems that are drawn from a seed, so that no rule can be fitted to all of them."""
