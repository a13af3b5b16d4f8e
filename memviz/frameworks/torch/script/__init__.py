"""Watching a script that knows nothing of memviz, from within its process. Begin with `watch`."""
