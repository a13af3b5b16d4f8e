"""NVIDIA's cards, by the names that people type and nvidia-smi prints."""

import re
from contextlib import suppress
from functools import cache

import msgspec

from memviz.support.errors import UsageError, suggestion
from memviz.support.files import bundled, read_json
from memviz.support.units import MIB, Size, parse_size

STAND_IN_MARK = " (stand-in, not a GPU)"
"""Follows the card's name in all that the stand-in for CUDA says of itself."""
USUAL_CARD = "A100-80GB"
"""Whose kernels are traced where no card is named and none is here."""
USUAL_CONTEXT_MIB = 768
_USUAL_USABLE_SHARE = 0.975
_USUAL_RESERVE_MIB = 400
"""Where no source has the figure, the driver is taken to keep 2.5%, and at least this much."""
_SIZE = re.compile(r"(?i)(?<![a-z\d])(\d+) ?gi?b?\b")
_LAPTOP = re.compile(r"(?i)laptop( gpu)?|mobile|(with )?max-?q( design)?|(?<=\d{4})m\b")


class Card(msgspec.Struct, frozen=True):
    name: str
    prints: tuple[str, ...]
    architecture: str
    capability: tuple[int, int]
    multiprocessors: int
    tflops: tuple[float, float]
    """Published, in float32 and in float16."""
    gb_per_second: int
    mib: int
    source: str = "NVIDIA's specification, checked against TechPowerUp's database"
    usable_mib: int | None = None
    usable_source: str = ""
    context_mib: int | None = None

    @property
    def usable_bytes(self) -> int:
        """What the driver leaves to CUDA."""
        assumed = min(int(_USUAL_USABLE_SHARE * self.mib), self.mib - _USUAL_RESERVE_MIB)
        return (self.usable_mib or assumed) * MIB

    @property
    def context_bytes(self) -> int:
        """Of that, what a process's CUDA context takes."""
        return (self.context_mib or USUAL_CONTEXT_MIB) * MIB

    @property
    def endless(self) -> "Card":
        """The same with a PiB of memory, to rehearse what no card holds."""
        return msgspec.structs.replace(self, usable_mib=1 << 30)

    def has_about(self, nbytes: int) -> bool:
        """The size on the box is up to a tenth more than nvidia-smi's."""
        return abs(nbytes / MIB - self.mib) <= self.mib / 10


@cache
def known_cards() -> list[Card]:
    return msgspec.convert(read_json(bundled("data") / "gpus.json")["gpus"], list[Card])


@cache
def cards_named(name: str) -> list[Card]:
    """Several where the name leaves the size open."""
    family, size = _family(name), _SIZE.search(name)
    # A100 PCIe is an A100, and the 4050 comes in laptops alone.
    for meant in (family, family.replace("pcie", ""), f"{family}laptop"):
        if alike := [each for each in known_cards() if _family(each.name) == meant]:
            break
    sized = [each for each in alike if not size or each.has_about(int(size[1]) << 30)]
    return sized or [each for each in known_cards() if _plain(name) in map(_plain, each.prints)]


def card_named(name: object, expected: str = "not") -> Card:
    if len(found := cards_named(str(name))) == 1:
        return found[0]
    if found:
        choices = " or ".join(each.name for each in found)
        raise UsageError(f"{name} comes in several sizes. Choose {choices}.")
    names, number = [each.name for each in known_cards()], re.search(r"\d{4}", str(name))
    namesakes = [each for each in names if number and number[0] in each]
    hint = suggestion(str(name).upper(), namesakes or names)
    raise UsageError(f"{name!r} is {expected} a known GPU.{hint} `mv.gpus()` lists them.")


def card_or_size(capacity: Size) -> Card | int:
    """A card's name comes first, since "4090" is one. No device has 24 bytes, so 24 is refused."""
    if not cards_named(str(capacity)):
        with suppress(UsageError):
            if (nbytes := parse_size(capacity)) >= MIB or isinstance(capacity, str):
                return nbytes
    return card_named(capacity, "neither a size with its unit, like 24GiB, nor")


def _plain(name: str) -> str:
    """Points stay, or the number 40.90 would name a card."""
    return re.sub(r"nvidia|geforce|tesla|[gr]tx|[^a-z0-9.]", "", name.lower())


def _family(name: str) -> str:
    """What the sizes of one card have in common: `3080laptop`."""
    model, laptop_words = _LAPTOP.subn("", _SIZE.sub("", name))
    model = re.sub(r"(?i)sxm\d?|hbm\de?|generation|blackwell", "", model)
    return _plain(model) + "laptop" * bool(laptop_words)
