"""What the operations on a pair of K and V caches share."""
