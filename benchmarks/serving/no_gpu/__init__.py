"""Lets vLLM's engine for CUDA run on the CPU, by pretending that there is an H100.

The scheduler, the cache manager, the worker, the model runner, the models, the loader, the choice of backend and
torch.compile's splitting are vLLM's own, and its Triton kernels run in Triton's interpreter. Each module here says what
it stands in for. Nothing here has a GPU's speed, memory, streams or rounding.
"""
