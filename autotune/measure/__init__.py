"""The accuracy gate, the timer, and the process that owns the GPU."""
