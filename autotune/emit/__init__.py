"""Writes the dispatch package."""
