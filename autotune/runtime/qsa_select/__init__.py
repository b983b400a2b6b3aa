"""Lists the tokens that Qwen's sparse attention reads: scores, top-k, and then its own kernel."""
