"""Questions about sizes: what fits, and how memory moves with batch, shape, depth and placement."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, submodules=["sweep"])[0]  # for `mv.sweep`
