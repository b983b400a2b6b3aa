"""One declaration for each operation, as `OP` in the module of its name. Nothing here needs torch."""
