"""Scores the keys of a paged cache for the newest tokens of each sequence."""
