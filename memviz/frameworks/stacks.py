"""What the stack of an allocation in PyTorch says about it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from memviz.core.timeline import BACKWARD, FORWARD, LOADING, OPTIMIZER, Use
from memviz.frameworks.recording import Site

_MOST_FRAMES, _MOST_LETTERS = 1000, 300
_SIGNS = {
    r"checkpoint\.py (recompute_fn|unpack_hook|backward)": (BACKWARD, Use.RECOMPUTED),
    r"memviz/frameworks/torch/\S+ _?unpack": (BACKWARD, Use.RECOMPUTED),
    r"autograd::Engine|torch/autograd/\w+\.py (\w*backward|grad)\b": (BACKWARD, None),
    # Where these are outermost, the engine has called them.
    r"(torch/autograd/function\.py apply|memviz/frameworks/torch/\S+ \S+)\Z": (BACKWARD, None),
    r"torch/(optim/|nn/utils/clip_grad|amp/grad_scaler\.py (step|unscale))": (OPTIMIZER, None),
    r"torch/nn/modules/\w+\.py (_apply|__init__)|\.py from_pretrained": (LOADING, Use.WEIGHT),
}
"""The first that a stack shows gives its phase, and perhaps its role."""
_LIBRARY = re.compile(r"(^|/)(torch|einops)/|contextlib\.py")
_IN_EVERY_REHEARSED_KERNEL = "memviz/frameworks/torch/rehearsal/host_values.py"
_ONLY_HANDS_ON = re.compile(r"memviz/frameworks/|torch/_ops\.py|<string>")
_OPERATOR = re.compile(r"at::_ops::_?([a-z0-9_]+?)(?:_+[A-Z]\w*|_)?::call")
_NODE = re.compile(r"generated::(\w+)::apply")
_WORKSPACE = re.compile(r"at::cuda::\w*(BlasHandle|Workspace)")


class _Frame(NamedTuple):
    path: str
    line: int
    name: str


class Stacks:
    """Few stacks differ, and a snapshot shares their frames, so each is read once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Site] = {}

    def site(self, frames: Sequence[Any]) -> Site:
        key = tuple(map(id, frames := frames[:_MOST_FRAMES]))
        if key not in self._known:
            self._known[key] = _site([_frame(each) for each in frames])
        return self._known[key]


def _frame(frame: Any) -> _Frame:
    match frame:
        case {"filename": str(path), "line": int(line), "name": str(name)} if abs(line) < 1 << 32:
            return _Frame(path[-_MOST_LETTERS:].replace("\\", "/"), line, name[:_MOST_LETTERS])
    return _Frame("", 0, "")


def _site(frames: list[_Frame]) -> Site:
    """Frames run from the innermost outwards. Backward has a thread of its own, without Python."""
    text = "\n".join(f"{each.path} {each.name}" for each in frames)
    python = [each for each in frames if each.path.endswith((".py", ">"))]
    python = [each for each in python if not each.path.endswith(_IN_EVERY_REHEARSED_KERNEL)]
    shown = (meaning for sign, meaning in _SIGNS.items() if re.search(sign, text))
    phase, role = next(shown, (FORWARD if python else BACKWARD, None))
    python = [each for each in python if not _ONLY_HANDS_ON.search(each.path)]
    the_users = [each for each in python if phase == OPTIMIZER or not _LIBRARY.search(each.path)]
    where = [f"{f.path.rpartition('/')[2]}:{f.line} {f.name}" for f in (the_users or python)[:1]]
    what = _OPERATOR.findall(text)[-1:]
    what = what if role is Use.RECOMPUTED else _NODE.findall(text)[:1] or what
    name = ": ".join(where + what).encode(errors="replace").decode() or phase
    return Site(name, phase, Use.WORKSPACE if _WORKSPACE.search(text) else role)
