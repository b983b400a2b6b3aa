"""Search spaces: their YAML, their expressions, and the candidates that they allow."""
