"""Grouped-query attention of each token over its own list of positions."""
