"""Quantises new tokens into a pair of INT8 caches."""
