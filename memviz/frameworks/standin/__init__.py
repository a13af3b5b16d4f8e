"""A stand-in for CUDA, on which a framework's own CUDA code runs and allocates without a card.

It is a library that a child process loads in place of NVIDIA's. Memory is addresses alone and
kernels do nothing, so it is no GPU: it says nothing of values or time.
"""

import ctypes
import os
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from memviz.frameworks.standin.build import LIBRARY
from memviz.frameworks.standin.build import built as built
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
    """What the library has met so far. With `stretches` set, the card grows to fit a request."""

    unknown_call: bytes | None
    _fields_ = [
        ("reads", ctypes.c_int64),
        ("launches", ctypes.c_int64),
        ("assumed", ctypes.c_int64),
        ("stretches", ctypes.c_int64),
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


def environment(card: Card, cuda: int | None = None, count: int = 1) -> dict[str, str]:
    """What a child process needs to find this card's stand-in, for that major version of CUDA."""
    folder, (major, minor) = built(cuda), card.capability
    sizes = f"{card.multiprocessors} {card.usable_bytes} {card.context_bytes}"

    def before(name: str, entry: object) -> str:
        return os.pathsep.join(filter(None, (str(entry), os.environ.get(name))))

    return {
        _CARD: f"{count} {major}.{minor} {sizes} {card.name}{STAND_IN_MARK}",
        "LD_PRELOAD": before("LD_PRELOAD", LIBRARY),  # a path here could have no spaces
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", folder),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned without a clock must never serve a real run.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "USE_HUB_KERNELS": "NO",  # or transformers fetches kernels once it sees a card
    }


def cuda_of_pytorch() -> int:
    """The major version that it is built for. Importing it would take seconds."""
    found = find_spec("torch")
    about = runpy.run_path(str(Path(found.origin or "").with_name("version.py"))) if found else {}
    if not about.get("cuda"):
        cause = f"{about['__version__']} is built without CUDA" if about else "none is installed"
        raise DeviceError(
            f"A rehearsal needs PyTorch's CUDA wheel, on Linux, and {cause}. `pip install torch` "
            "gives that wheel there, and needs no GPU."
        )
    return int(about["cuda"].partition(".")[0])


def shadowed(scratch: Path, unshadowed: list[Path]) -> dict[str, str]:
    """What a child on the stand-in needs to keep all that it writes within `scratch`."""
    (shadow := scratch / "shadow").mkdir()
    (temporary := scratch / "tmp").mkdir()
    folders = ["/proc", "/sys", *map(os.path.realpath, (temporary, *unshadowed))]
    return {
        "MEMVIZ_SHADOW": os.path.realpath(shadow),
        "MEMVIZ_UNSHADOWED": f":{':'.join(folders)}:",
        "TMPDIR": str(temporary),  # sockets are made there, and those have no shadow
        "PYTHONDONTWRITEBYTECODE": "1",
    }


@contextmanager
def downloading() -> Iterator[None]:
    """Meanwhile this thread makes real files."""
    count = ctypes.CDLL(None).standin_downloading
    count(1)
    try:
        yield
    finally:
        count(-1)


@cache
def log() -> Log | None:
    """None unless this process runs on the stand-in."""
    return Log.in_dll(ctypes.CDLL(None), "standin_log") if _CARD in os.environ else None
