"""What `vllm_serving.py` and `tests/vllm_plugin` share: how to start vLLM, and on which models."""
