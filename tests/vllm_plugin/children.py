"""What a test sees when a process with vLLM fails."""

from benchmarks.serving.children import ChildError

__all__ = ["ChildError"]
