"""What dense and sparse MLA share."""
