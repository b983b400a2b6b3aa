"""Writes tokens into their slots of a paged MLA cache."""
