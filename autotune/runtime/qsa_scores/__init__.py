"""Scores the blocks that each packed token sees, for Qwen's indexer."""
