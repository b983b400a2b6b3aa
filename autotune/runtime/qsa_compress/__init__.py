"""Pools raw keys into the block keys of Qwen's indexer, as tokens arrive."""
