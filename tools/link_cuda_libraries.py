"""Let mxnet-cu112 find the CUDA libraries that pip installed: it looks beside its own library."""

import sysconfig
from importlib import metadata
from pathlib import Path

packages = Path(sysconfig.get_path("platlib"))
for stale in packages.glob("mxnet/lib*.so*"):
    if stale.is_symlink():
        stale.unlink()

installed = {each.name.replace("_", "-"): each for each in metadata.distributions()}
if "mxnet-cu112" in installed:
    for name, distribution in installed.items():
        if name.startswith("nvidia-") and name.endswith("-cu11"):
            for file in distribution.files or ():
                if ".so" in file.suffixes and not (link := packages / "mxnet" / file.name).exists():
                    link.symlink_to(Path("..", file))
    # cuDNN opens the compiler by a name without a version.
    (packages / "mxnet/libnvrtc.so").symlink_to("libnvrtc.so.11.2")
