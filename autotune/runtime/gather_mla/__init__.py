"""Reads sequences out of a paged MLA cache, one after another."""
