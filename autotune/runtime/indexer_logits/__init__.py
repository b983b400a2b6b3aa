"""Scores packed keys for the tokens of a prefill, each in its own range."""
