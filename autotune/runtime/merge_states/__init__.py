"""Joins the attention of the same queries over two sets of keys."""
