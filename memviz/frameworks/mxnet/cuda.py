"""Whether the installed MXNet can use a card."""

from importlib import metadata

from memviz.core.versions import why_mxnet_cannot_use
from memviz.support.devices import Device
from memviz.support.errors import DeviceError


def has_cuda_build() -> bool:
    """Read from the package's name, because a CUDA build cannot be imported without a driver."""
    names = metadata.packages_distributions().get("mxnet", [])
    return any(name.replace("_", "-").startswith("mxnet-cu") for name in names)


def require_support(card: Device) -> None:
    if why := why_mxnet_cannot_use(card.name, card.capability):
        raise DeviceError(f'{why} Use another card, or device="cpu".')
    if not has_cuda_build():
        raise DeviceError(
            f"This machine has a card ({card.name}), but the MXNet installed is the CPU build. "
            "`make lab CUDA=1` or environment-cuda.yml installs mxnet-cu112."
        )
