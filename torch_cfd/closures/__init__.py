"""Models of the scales that a grid lacks, the exact term that they stand for, and ways to train and compare them."""

import lazy_loader

# Names load on first use, from the list in __init__.pyi, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
