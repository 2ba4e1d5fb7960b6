"""Datasets: generation from presets, import, export and checks."""

import lazy_loader

# Names load on first use, from the list in __init__.pyi, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
