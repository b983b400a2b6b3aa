"""A projection whose weight is e4m3, with a scale for each block of 128 x 128."""
