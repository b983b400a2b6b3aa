"""Quantises keys into their slots of the indexer's paged cache."""
