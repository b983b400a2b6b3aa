"""The results format, its folder, and the dispatch catalog that follows from it."""
