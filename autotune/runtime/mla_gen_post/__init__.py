"""The absorb product after attention: from the latent space to each head's values."""
