"""What the ragged and the paged logits of the indexer share."""
