"""What people see: tables, plots, the graph diagram and the explorer."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, submodules=["plot"])[0]  # for `mv.plot`
