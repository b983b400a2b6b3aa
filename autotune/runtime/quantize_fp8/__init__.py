"""Rounds activations to e4m3, with a scale for every 128 channels."""
