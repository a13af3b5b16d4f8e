"""Plans that recompute whole modules, and their export as plain `torch.utils.checkpoint` code."""

from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import groupby, takewhile

import numpy as np

from memviz.core.errors import BudgetError, PlanError, UsageError
from memviz.core.files import FilePath, write_file
from memviz.core.graph import Graph
from memviz.core.patterns import Patterns, select
from memviz.core.plan import Plan
from memviz.core.topology import Mask
from memviz.core.units import Size, format_size, parse_size
from memviz.frameworks.torch.scope import path_of
from memviz.simulation.profile import simulate

Segment = tuple[str, ...]
"""The path of a module, or of several that follow each other in a Sequential."""

STRATEGY = "modules"


def module_plan(graph: Graph, modules: Patterns = (), budget: Size | None = None) -> Plan:
    """Recompute each of these modules from its inputs; by default, every numbered block.

    With a `budget`, only as many of them as that takes.
    """
    tree = _Tree(graph)
    chosen = [tree.paths[at] for at in select([(p,) for p in tree.paths], modules, "module")]
    chosen = chosen or list(filter(_is_numbered, tree.paths))
    outermost = [path for path in chosen if not any(path.startswith(f"{p}.") for p in chosen)]
    masks = {path: tree.mask([(path,)]) for path in outermost}

    def plan_of(paths: Iterable[str]) -> Plan:
        each = [tree.mask([]), *(masks[path] for path in paths)]
        return graph.plan_for(np.any(each, axis=0), STRATEGY)

    if budget is None:
        return plan_of(masks)
    limit, paths = parse_size(budget), list(masks)
    peaks = [simulate(graph, plan_of(paths[:count])).peak_bytes for count in range(len(paths) + 1)]
    if min(peaks) > limit:
        raise BudgetError(
            f"Recomputing whole modules reaches {format_size(min(peaks))}, not "
            f"{format_size(limit)}. Name other modules, or use `search_plan`, which goes lower."
        )
    paths = paths[: next(count for count, peak in enumerate(peaks) if peak <= limit)]
    for path in sorted(paths, key=lambda path: -graph.costs[masks[path]].sum()):
        fewer = [each for each in paths if each != path]
        paths = fewer if simulate(graph, plan_of(fewer)).peak_bytes <= limit else paths
    return plan_of(paths)


def to_checkpoint_code(graph: Graph, plan: Plan | FilePath, path: FilePath | None = None) -> str:
    """Python source whose `add_checkpoints(model)` follows the plan with PyTorch alone.

    It is also written to `path`, if that is given.
    """
    tree, rerun = _Tree(graph), simulate(graph, plan).rerun
    segments = list(dict.fromkeys(tree.segments(rerun, "", range(len(rerun)))))
    if len(astray := np.flatnonzero(tree.mask(segments) != rerun)):
        raise PlanError(
            f"At {graph.operators[astray[0]].name} the plan does not recompute whole modules, so "
            "torch.utils.checkpoint cannot follow it. `module_plan` makes plans that it can."
        )
    listed = "".join(f"    {list(segment)!r},\n" for segment in segments)
    template = files(__package__).joinpath("exported.py").read_text()
    code = template.replace("[str]] = []", f"[str]] = [\n{listed}]")
    if path is not None:
        write_file(path, code.encode())
    return code


def _is_numbered(path: str) -> bool:
    return path.rpartition(".")[2].isdigit()


class _Tree:
    """The modules of a graph, told from its operators' keys."""

    def __init__(self, graph: Graph) -> None:
        if graph.framework != "torch":
            raise UsageError(f"Only PyTorch graphs have modules, and {graph.name} is not one.")
        self._topology = topology = graph.topology
        self._owners = [path_of(key) for key in topology.keys]
        lineages = (owner.split(".") for owner in self._owners if owner)
        prefixes = (".".join(each[: n + 1]) for each in lineages for n in range(len(each)))
        self.paths = list(dict.fromkeys(prefixes))
        backward = topology.operators[topology.forward_count :]
        self._saved = {tensor for each in backward for tensor in each.reads + each.holds}
        self._last_readers = {tensor: reader for _, tensor, reader in topology.links.tolist()}

    def mask(self, segments: Iterable[Segment]) -> Mask:
        mask = np.zeros(len(self._owners), dtype=np.bool_)
        for segment in segments:
            prefixes = tuple(f"{path}." for path in segment)
            inside = [f"{owner}.".startswith(prefixes) for owner in self._owners]
            for is_inside, call in groupby(range(len(inside)), inside.__getitem__):
                if is_inside and (positions := list(call)):
                    mask[self._wanted(range(positions[0], positions[-1] + 1))] = True
        return mask

    def segments(self, rerun: Mask, parent: str, span: range) -> Iterator[Segment]:
        """The largest modules within `span` that the plan recomputes as a whole."""
        children = list(self._children(parent, span))
        while children:
            path, call = children[0]
            if run := self._shortest_run(rerun, children):
                yield run
            elif path and rerun[call].any():
                yield from self.segments(rerun, path, call)
            del children[: len(run) or 1]

    def _shortest_run(self, rerun: Mask, children: list[tuple[str, range]]) -> Segment:
        """The first child, or it and the numbered ones after it, if they make one segment."""
        paths, first = [path for path, _ in children], children[0][1]
        numbered = len(list(takewhile(_is_numbered, paths)))
        for count in range(1, max(numbered, 1) + 1) if paths[0] and rerun[first].any() else ():
            span = range(first.start, children[count - 1][1].stop)
            if self._wanted(span) == [at for at in span if rerun[at]]:
                return tuple(paths[:count])
        return ()

    def _children(self, parent: str, span: range) -> Iterator[tuple[str, range]]:
        """Each call of a child. The parent's own operators have an empty path."""
        depth = parent.count(".") + 1 if parent else 0

        def child(at: int) -> str:
            parts = self._owners[at].split(".")
            return ".".join(parts[: depth + 1]) if len(parts) > depth else ""

        for path, call in groupby(span, child):
            positions = list(call)
            yield path, range(positions[0], positions[-1] + 1)

    def _wanted(self, span: range) -> list[int]:
        """What runs again if `span` keeps only its inputs and outputs."""
        topology, needed, wanted = self._topology, set[int](), []
        for at in reversed(span):
            operator = topology.operators[at]
            overwritten = (operator.inputs[reuse.input] for reuse in operator.reuses)
            if any(topology.producers[tensor] < span.start for tensor in overwritten):
                return []  # a checkpoint cannot start from an input that it has overwritten
            leaves = any(self._last_readers.get(t, at) >= span.stop for t in operator.outputs)
            is_needed = any(t in needed or t in self._saved for t in operator.outputs)
            if is_needed and not leaves and not operator.pinned:
                wanted.append(at)
                needed.update(operator.reads)
        return wanted[::-1]
