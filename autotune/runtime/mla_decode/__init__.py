"""Attention of a few query tokens over a paged MLA cache, whose rows serve as both keys and values."""
