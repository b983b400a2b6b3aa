"""layer_whole has no table of its own, and so no shapes: the rows of layer_step choose among its kernels."""
