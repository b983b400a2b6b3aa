"""A step of the sparse MLALayer: the indexer's queries, keys and head weights, and the plan that scoring follows."""
