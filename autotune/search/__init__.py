"""Finds the kernel of each row: Optuna trials, a play-off, and the edges between rows."""
