"""The operations in float32 PyTorch. They serve CPU tensors, and the accuracy gate takes its answers from them.

A program calls them with no gradient and no autocast.
"""
