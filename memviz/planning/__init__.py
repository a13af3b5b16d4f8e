"""Choosing what to recompute. Every strategy only chooses; the one simulation scores them all."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, submodules=["classics"])[0]  # for `mv.classics`
