"""Fine-tuning against the PDE residual, and error estimates without ground truth."""

import lazy_loader

# Names load on first use, from the list in __init__.pyi, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
