"""What the attention operations share."""
