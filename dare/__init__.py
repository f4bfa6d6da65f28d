"""Does this estimator reach the rate that the theory promises, and if not, why not?

The public names are listed in `__init__.pyi`. Each is imported on first use, so that `dare --help`
and `dare fit` do not wait for JAX.
"""

import lazy_loader

__version__ = "0.9.1"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
