"""The CI gate: is each stored row still built from the same code, right, and as fast?"""
