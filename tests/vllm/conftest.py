from fixtures import kernels

__all__ = ["kernels"]
