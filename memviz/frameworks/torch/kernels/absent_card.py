"""Answering for a card that is not here, or is not the one that a step is predicted for."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.autograd import DeviceType

from memviz.support.cards import USUAL_CARD, Card, card_named, cards_named
from memviz.support.errors import DeviceError
from memviz.support.units import MIB

_SPEEDS = {"memory_clock_rate": 1_593_000, "memory_bus_width": 5120}
"""That card's, for every card. Libraries only tune by them."""
_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
_CUDA, _META = int(DeviceType.CUDA), int(DeviceType.Meta)
"""Positions among those guards."""


def card_for(gpu: str | None) -> Card:
    """The one that is named, or else the one in this machine, or else the usual one."""
    if gpu is not None or not torch.cuda.is_available():
        return card_named(gpu or USUAL_CARD)
    own = torch.cuda.get_device_properties()
    alike = (cards_named(own.name) or cards_named(USUAL_CARD))[0]
    sizes = own.multi_processor_count, alike.tflops, alike.gb_per_second, own.total_memory // MIB
    return Card(own.name, (own.name,), "", (own.major, own.minor), *sizes, source="")


@contextmanager
def answering_as(gpu: str | None) -> Iterator[None]:
    """The questions that models put to the driver."""
    if gpu is None and torch.cuda.is_available():
        yield
        return
    card = card_named(gpu or USUAL_CARD)
    (major, minor), name = card.capability, card.prints[0]
    answers = {
        "torch.cuda.get_device_capability": card.capability,
        "torch.cuda.get_device_name": name,
        "torch.cuda.get_device_properties": SimpleNamespace(
            name=name,
            major=major,
            minor=minor,
            total_memory=card.usable_bytes,
            multi_processor_count=card.multiprocessors,
            **_SPEEDS,
        ),
        "torch.cuda.is_bf16_supported": True,
    }
    with ExitStack() as patches:
        if not torch.cuda.is_available():
            _provide_device_guard()
            answers["torch.cuda.current_device"] = 0
            answers["torch.cuda.amp.common.amp_definitely_not_available"] = False
        for question, answer in answers.items():
            patches.enter_context(patch(question, lambda *_, answer=answer, **__: answer))
        yield


def _provide_device_guard() -> None:
    """A build without CUDA has none, and aborts. The meta device's does nothing, and so serves."""
    libraries = [str(each) for each in Path(torch.__file__).parent.glob("lib/*c10.*")]
    with suppress(IndexError, OSError, ValueError):
        guards = (ctypes.c_void_p * (_META + 1)).in_dll(ctypes.CDLL(libraries[0]), _GUARDS)
        guards[_CUDA] = guards[_CUDA] or guards[_META]  # it stays: tensors may outlive the trace
        if guards[_CUDA]:
            return
    if not torch.backends.cuda.is_built():
        raise DeviceError(
            f"This build of PyTorch ({torch.__version__}) cannot follow a CUDA step. Install a "
            'CUDA build, which needs no GPU for that, or use device="cpu".'
        )
