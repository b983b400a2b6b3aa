"""What the operations on a paged MLA cache share."""
