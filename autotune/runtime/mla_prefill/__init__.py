"""Attention of packed sequences over their own expanded keys and values."""
