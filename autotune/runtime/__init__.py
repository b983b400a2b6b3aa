"""What an emitted package holds verbatim, and what the tuner measures through.

It imports only torch, cuda-bindings and, relatively, itself. `selection` and each `signature` need neither.
"""
