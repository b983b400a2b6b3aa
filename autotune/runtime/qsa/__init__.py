"""What the operations of Qwen's indexer share."""
