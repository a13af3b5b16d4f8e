"""A user's script in a process of its own. Nothing here imports PyTorch before the script does.

`launch` starts Python with `site` on its path, so that `start` runs first in that process and in
every other that it starts. What watches PyTorch there is in `frameworks/torch/script`.
"""
