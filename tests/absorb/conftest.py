from tests.kernels.conftest import builder

__all__ = ["builder"]
