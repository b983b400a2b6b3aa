"""Attention of each token over its own list of slots in an MLA cache."""
