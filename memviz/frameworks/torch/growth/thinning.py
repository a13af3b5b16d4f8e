"""Sketching other sizes without the blocks that repeat an earlier one, and putting those back."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

from msgspec import structs

from memviz.core.graph import Graph
from memviz.core.tensor_types import TensorType
from memviz.core.topology import ModuleCall, Operator
from memviz.frameworks.sketch import Sketch, Value, assembled
from memviz.support.errors import ModelError

Twins = Mapping[str, str]
"""For each block that is passed over, the path of one like it that runs."""

_LEAST_SHARE = 1 / 3
"""Of the forward operators. Passing over fewer would not pay for one more sketch."""
_BLOCK = re.compile(r"(?:(?!\d+\.)\w+\.)*\d+")
_POSITION = re.compile("(layer|block)_?(id|num)|idx|index")
_SETTINGS = (bool, int, float, str, type(None))


def twins_in(sketch: Sketch, root: Any) -> Twins:
    """Blocks are alike in their operators, their sizes and their settings. A list's last runs."""
    counts = Counter(call.path for call in sketch.calls)
    blocks = [e for e in sketch.calls if counts[e.path] == 1 and _BLOCK.fullmatch(e.path)]
    owned: dict[int, list[int]] = {}
    for position, operator in enumerate(sketch.operators):
        owned.setdefault(operator.gradient_of, []).append(position)

    def signature(call: ModuleCall) -> object:
        span = range(call.start, call.stop)
        operators = [sketch.operators[at] for each in span for at in (each, *owned.get(each, ()))]
        sizes = [(each.kind, *(sketch.values[t][2:] for t in each.writes)) for each in operators]
        return _parent(call.path), *sizes, *_settings(root, call.path)

    firsts: dict[object, str] = {}
    twins, passed = {}, 0
    for call, following in pairwise(blocks):
        first = firsts.setdefault(signature(call), call.path)
        if first != call.path and _parent(following.path) == _parent(call.path):
            twins[call.path], passed = first, passed + call.length
    return twins if passed >= _LEAST_SHARE * sketch.forward_count else {}


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _settings(root: Any, path: str) -> Iterator[object]:
    """Without the block's own number, which many keep."""
    number = int(path.rpartition(".")[2])
    for module in root.get_submodule(path).modules():
        for name, value in vars(module).items():
            is_own = type(value) is int and value == number and _POSITION.search(name)
            if type(value) in _SETTINGS and not is_own:
                yield name, value


def pass_over(root: Any, twins: Twins) -> None:
    """Each gives what the block before it gave. The modules must hold copies of their state."""
    outputs: dict[str, Any] = {}

    def run(parent: str, forward: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        if forward:
            outputs[parent] = forward(*args, **kwargs)
        return outputs[parent]

    for parent in set(map(_parent, twins)):
        for name, block in root.get_submodule(parent).named_children():
            is_passed = f"{parent}.{name}".lstrip(".") in twins
            vars(block)["forward"] = partial(run, parent, None if is_passed else block.forward)


def filled(whole: Sketch, thin: Graph, twins: Twins) -> Graph:
    """The graph of a sketch, which grows as one of the same sizes does where they are alike."""
    paths = re.compile("|".join(rf"(?<![\w.]){re.escape(path)}\b" for path in twins) or "$^.")

    @cache
    def renamed(name: str) -> str:
        return paths.sub(lambda path: twins[path[0]], name)

    kinds = [thin.types[tensor.type] for tensor in thin.tensors]
    labels = _numbered(
        (tensor.name, _size(kind)) for tensor, kind in zip(thin.tensors, kinds, strict=True)
    )
    known = dict(zip(labels, kinds, strict=True))
    by_label = dict(zip(_labels(thin.operators), thin.operators, strict=True))

    def with_flops(operator: Operator, label: tuple[tuple[str, object], int]) -> Operator:
        if not (operator.key or operator.again):
            return operator
        (name, kind), number = label
        twin = by_label[(renamed(name), kind), number]
        return structs.replace(operator, flops=twin.flops, flop_law=twin.flop_law)

    try:
        types = [
            known[(renamed(name), size), number]
            for (name, size), number in _numbered((each.name, _size(each)) for each in whole.values)
        ]
        operators = list(map(with_flops, whole.operators, _labels(whole.operators)))
    except KeyError as error:
        raise ModelError(f"Its blocks are not as alike as they look: {error}.") from None
    graph = assembled(whole, operators, types, name="", framework="", batch=thin.batch)
    return replace(thin, topology=graph.topology, types=graph.types)


def _labels(operators: Iterable[Operator]) -> Iterator[tuple[tuple[str, object], int]]:
    return _numbered((each.key or each.name, each.kind) for each in operators)


def _size(each: Value | TensorType) -> object:
    """Scratch follows no law exactly, and so goes by its name."""
    return len(each.phases) or each.shape, each.dtype, each.precision


def _numbered(labels: Iterable[tuple[str, object]]) -> Iterator[tuple[tuple[str, object], int]]:
    seen: Counter[object] = Counter()
    for label in labels:
        yield label, seen[label]
        seen[label] += 1
