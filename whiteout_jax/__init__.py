"""Whiteout, adaptive Gaussian noise on each connection, for JAX and Flax."""

import lazy_loader

__version__ = "0.4.0"  # Here, so that a checkout that is not installed knows it too.

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
