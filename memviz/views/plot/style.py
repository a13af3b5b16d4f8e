"""One look for every figure."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib as mpl

INK = "#222222"
MUTED = "#6b6b6b"
FAINT = "#e4e4e4"


class Look(NamedTuple):
    colour: str
    marker: str
    line: Any


STRATEGY_LOOKS = {
    "no optimization": Look("#000000", "x", ":"),
    "never freeing": Look("#777777", "+", ":"),
    "in-place only": Look("#cc79a7", "v", "-."),
    "sharing": Look("#56b4e9", "s", "--"),
    "drop BN-ReLU": Look("#009e73", "^", (0, (4, 1, 1, 1, 1, 1))),
    "DO_MIRROR": Look("#882255", "P", (0, (1, 1))),
    "√n segments": Look("#999933", "p", (0, (5, 1))),
    "sublinear": Look("#e69f00", "D", "--"),
    "memviz": Look("#005a96", "o", "-"),
}
OURS = STRATEGY_LOOKS["memviz"]
_PYTORCH_LOOKS = {
    "no checkpoints": STRATEGY_LOOKS["sharing"],
    "every block": STRATEGY_LOOKS["sublinear"],
    "checkpoint_sequential": STRATEGY_LOOKS["√n segments"],
    "selective": STRATEGY_LOOKS["drop BN-ReLU"],
    "memviz, at every block's peak": Look("#005a96", "*", "-"),
}
"""Each has that of its nearest kin among the classics."""

_SETTINGS = {
    "font.family": "DejaVu Sans",
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.labelsize": 8,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handlelength": 1.8,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.1,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "grid.color": FAINT,
    "grid.linewidth": 0.5,
    # A layer's name is text, whatever dollar signs it has.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "memviz",
    "savefig.bbox": "standard",
}


@contextmanager
def styled() -> Iterator[None]:
    """These settings for a while. The user's own come back afterwards."""
    # Not `rc_context`: it would also undo the interactive mode that a notebook's first figure sets.
    own = {key: mpl.rcParams[key] for key in _SETTINGS}
    mpl.rcParams.update(_SETTINGS)
    try:
        yield
    finally:
        mpl.rcParams.update(own)


def looks_for(names: Iterable[str], special: Mapping[str, Look] | None = None) -> list[Look]:
    """A strategy always has its own look. Other names take those that are left, ours first."""
    names, known = list(names), STRATEGY_LOOKS | _PYTORCH_LOOKS | dict(special or {})
    taken = [(STRATEGY_LOOKS | _PYTORCH_LOOKS).get(name) for name in names]
    unused = [look for look in reversed(STRATEGY_LOOKS.values()) if look not in taken]
    spare = cycle(unused or [OURS])
    return [known.get(name) or next(spare) for name in names]
