"""The absorb product before attention: queries into the latent space."""
