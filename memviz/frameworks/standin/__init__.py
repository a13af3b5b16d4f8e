"""A stand-in for CUDA, on which a framework's own CUDA code runs and allocates without a card.

It is a library that a child process loads in place of NVIDIA's. Memory is addresses alone and
kernels do nothing, so it is no GPU: it says nothing of values or time.
"""

import ctypes
import os
from functools import cache

from memviz.frameworks.standin.build import LIBRARY, built
from memviz.support.cards import STAND_IN_MARK, Card
from memviz.support.errors import DeviceError

_CARD = "MEMVIZ_STANDIN_CARD"
_ASSUMED = (
    "cuDNN's workspace for convolutions",
    "cuDNN's own workspace for attention",
    "cuDNN's workspace and reserve for RNNs",
    "cuDNN's workspace for BatchNorm and CTC",
    "cuFFT's workspace",
)
"""By the bits of `enum assumed` in standin.h."""


class Log(ctypes.Structure):
    """What the library has met so far."""

    unknown_call: bytes | None
    _fields_ = [
        ("reads", ctypes.c_int64),
        ("launches", ctypes.c_int64),
        ("assumed", ctypes.c_int64),
        ("unknown_call", ctypes.c_char_p),
    ]

    def assumed_sizes(self) -> tuple[str, ...]:
        """Those that it was asked for and cannot know."""
        return tuple(what for bit, what in enumerate(_ASSUMED) if self.assumed >> bit & 1)

    def require_known_calls(self) -> None:
        """A library may swallow the failure that it got, and go another way than on a card."""
        if call := self.unknown_call:
            self.unknown_call = None
            raise DeviceError(
                f"memviz's stand-in for CUDA does not know {call.decode()}, so this step cannot be "
                "rehearsed. Run it on a real card."
            )


def environment(card: Card, cuda: int | None = None) -> dict[str, str]:
    """What a child process needs to find this card's stand-in, for that major version of CUDA."""
    folder, (major, minor) = built(cuda), card.capability
    sizes = f"{card.multiprocessors} {card.usable_bytes} {card.context_bytes}"

    def before(name: str, entry: object) -> str:
        return os.pathsep.join(filter(None, (str(entry), os.environ.get(name))))

    return {
        _CARD: f"{major}.{minor} {sizes} {card.name}{STAND_IN_MARK}",
        "LD_PRELOAD": before("LD_PRELOAD", LIBRARY),  # a path here could have no spaces
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", folder),
        "CUDA_VISIBLE_DEVICES": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned without a clock must never serve a real run.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "USE_HUB_KERNELS": "NO",  # or transformers fetches kernels once it sees a card
    }


@cache
def log() -> Log | None:
    """None unless this process runs on the stand-in."""
    return Log.in_dll(ctypes.CDLL(None), "standin_log") if _CARD in os.environ else None
