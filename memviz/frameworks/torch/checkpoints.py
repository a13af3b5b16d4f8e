"""Plans that recompute modules, and their export as plain `torch.utils.checkpoint` code."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib.resources import files

from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.topology import Mask
from memviz.frameworks.torch.module_tree import ModuleTree
from memviz.simulation.logits import remark_on_logits
from memviz.simulation.profile import Profile, simulate
from memviz.simulation.segments import calls_of
from memviz.support.errors import BudgetError, DepartureWarning, PlanError, warn
from memviz.support.files import FilePath, write_file
from memviz.support.patterns import Patterns
from memviz.support.units import Size, format_size, parse_size

STRATEGY = "modules"
_IMPORTS = re.compile(r"(?m)\n(?:^(?:import|from) [\w.]+.*\n\n?)+")
_CLOSE = 1.05
"""Two peaks within this factor are the same promise."""
_ALL, _MOST_DEPTHS = sys.maxsize, 12


def module_plan(
    graph: Graph,
    modules: Patterns = (),
    budget: Size | None = None,
    *,
    keep: Patterns = (),
    whole: bool = False,
) -> Plan:
    """Recompute each of these modules from its inputs; by default, every numbered block.

    Within them, the matrix products, convolutions and attention that `keep` matches are kept. With
    a `budget` as many are kept as it allows, unless modules are to be recomputed `whole`. The
    figures are those of the exported checkpoints, unless a module cannot have one.
    """
    blocks = _Blocks(graph, modules, graph.select(keep))
    if budget is None:
        return _with_shortfall(graph, blocks.plan(dict.fromkeys(blocks.paths, _ALL)))
    limit = parse_size(budget)
    found = [] if whole else list(blocks.selectively_within(limit))
    if not found or found[0].recompute > blocks.cheapest:
        found += blocks.wholly_within(limit)
    if not found:
        least = blocks.least
        advice = remark_on_logits(least) or ["Name other modules, or use `search_plan`."]
        raise BudgetError(
            f"Recomputing whole modules reaches {format_size(least.peak_bytes)}, not "
            f"{format_size(limit)}. {advice[0]}"
        )
    best = min(found, key=lambda each: (each.recompute, len(each.plan.kept)))
    return _with_shortfall(graph, best.plan)


class _Blocks:
    """Plans that give each module a *depth*: how many of its costly operators run again too."""

    def __init__(self, graph: Graph, modules: Patterns, always_kept: Mask) -> None:
        self._graph, self._tree = graph, ModuleTree(graph)
        paths = self._tree.outermost(modules)
        exportable = [path for path in paths if not self._tree.hazard((path,))]
        self.paths = exportable if exportable and not modules else paths
        self._is_exportable, self._always_kept = self.paths == exportable, always_kept
        self.keepable = {path: self._tree.keepable((path,)) for path in self.paths}
        self._costs = {path: graph.costs[self._tree.mask([(path,)])].sum() for path in self.paths}
        self.cheapest = min(self._costs.values(), default=0)
        self.least = simulate(graph, self.plan({}))

    def plan(self, depths: Mapping[str, int]) -> Plan:
        kept = []
        for path, depth in depths.items():
            free = [at for at in self.keepable[path] if not self._always_kept[at]]
            kept += [at for at in self.keepable[path] if at not in free[:depth]]
        return self.plan_keeping(depths, kept)

    def plan_keeping(self, paths: Iterable[str], kept: list[int]) -> Plan:
        graph, segments = self._graph, tuple((path,) for path in paths)
        plan = graph.plan_for(self._tree.mask(segments, kept), STRATEGY)
        keys = frozenset(graph.topology.keys[at] for at in kept)
        return replace(plan, segments=segments, kept=keys) if self._is_exportable else plan

    def selectively_within(self, limit: int) -> Iterator[Profile]:
        """All go deeper, step by step, and the last step is taken by as few as will do."""
        most = max(map(len, self.keepable.values()), default=0)
        depths = sorted({round(most * step / _MOST_DEPTHS) for step in range(_MOST_DEPTHS + 1)})
        before: dict[str, int] = {}
        for depth in depths:
            if self._profile(deeper := dict.fromkeys(self.paths, depth)).peak_bytes <= limit:
                steps = [before | dict.fromkeys(self.paths[:n], depth) for n in range(len(deeper))]
                count = bisect_left(steps, True, key=lambda e: self._profile(e).peak_bytes <= limit)
                yield self._profile([*steps, deeper][count])
                return
            before = deeper

    def wholly_within(self, limit: int) -> Iterator[Profile]:
        def profile(paths: list[str]) -> Profile:
            return self._profile(dict.fromkeys(paths, _ALL))

        firsts = (self.paths[:count] for count in range(len(self.paths) + 1))
        if (needed := next((e for e in firsts if profile(e).peak_bytes <= limit), None)) is None:
            return
        for path in sorted(needed, key=self._costs.__getitem__, reverse=True):
            fewer = [each for each in needed if each != path]
            needed = fewer if profile(fewer).peak_bytes <= limit else needed
        yield profile(needed)

    def _profile(self, depths: Mapping[str, int]) -> Profile:
        profile = simulate(self._graph, self.plan(depths))
        self.least = min(self.least, profile, key=lambda each: each.peak_bytes)
        return profile


def _with_shortfall(graph: Graph, plan: Plan) -> Plan:
    exported, applied = (simulate(graph, each).peak_bytes for each in (plan, plan.as_applied()))
    if applied <= _CLOSE * exported:
        return plan
    return replace(
        plan,
        shortfall=f"Applied, this plan for {graph.name} keeps operators that only a checkpoint can "
        f"run again, and so takes {format_size(applied)} at batch {graph.batch}. The code from "
        f"`to_checkpoint_code` takes the {format_size(exported)} that is predicted for it.",
    )


def to_checkpoint_code(graph: Graph, plan: Plan | FilePath, path: FilePath | None = None) -> str:
    """Python source whose `add_checkpoints(model)` follows the plan with PyTorch alone.

    It states its own predicted peak, and is also written to `path`, if that is given.
    """
    tree, profile = ModuleTree(graph), simulate(graph, plan := as_plan(plan))
    exported = profile if plan.segments else _as_checkpoints(tree, profile)
    for segment in (segments := exported.plan.segments):
        tree.require_safe(segment)
    peak = format_size(exported.peak_bytes)
    if not 1 / _CLOSE <= exported.peak_bytes / max(profile.peak_bytes, 1) <= _CLOSE:
        warn(
            f"A checkpoint runs its whole segment at once, so this code takes {peak} where the "
            f"plan itself takes {format_size(profile.peak_bytes)}.",
            DepartureWarning,
        )
    reading = [each[0] for each in segments if any(c.copied_inputs for c in calls_of(graph, each))]
    listed = "".join(f"    {list(segment)!r},\n" for segment in segments)
    policies = ((each[0], tree.policy(each, exported.plan.kept)) for each in segments)
    kept = "".join(f"    {name!r}: {policy!r},\n" for name, policy in policies if policy)
    length = f" at length {graph.length:,}" if graph.length else ""
    stated = (
        f"{exported.heading} peak at batch {graph.batch}: {peak}.\n"
        f"That is for the eager step{length}. A compiled one keeps other tensors."
    )
    code = (
        _template()
        .replace('\n"""\n', f'\n\n{stated}\n"""\n', 1)
        .replace("OUTSIDE: list[str] = []", f"OUTSIDE: list[str] = {reading!r}", 1)
        .replace("...]] = {}", f"...]] = {{\n{kept}}}" if kept else "...]] = {}", 1)
        .replace("list[list[str]] = []", f"list[list[str]] = [\n{listed}]", 1)
    )
    if path is not None:
        write_file(path, code.encode())
    return code


def _as_checkpoints(tree: ModuleTree, profile: Profile) -> Profile:
    """Whole modules if the plan is made of those, or else blocks that keep what it keeps."""
    graph, rerun = profile.graph, profile.rerun
    if (segments := tree.segments(rerun)) is not None:
        return simulate(graph, replace(profile.plan, segments=segments))
    blocks = _Blocks(graph, (), graph.select(()))
    paths = [path for path in blocks.paths if (tree.mask([(path,)]) & rerun).any()]
    kept = [at for path in paths for at in blocks.keepable[path] if not rerun[at]]
    exported = simulate(graph, blocks.plan_keeping(paths, kept))
    if exported.plan.segments and exported.peak_bytes <= _CLOSE * profile.peak_bytes:
        return exported
    raise PlanError(
        "The plan does not recompute whole modules, and torch.utils.checkpoint cannot reach its "
        f"{format_size(profile.peak_bytes)} by keeping what it keeps. `module_plan` with a budget "
        "makes plans that it can follow."
    )


def _template() -> str:
    """`exported.py`, with the one module of ours that it imports joined to it."""
    ours, shared = (
        files("memviz.frameworks").joinpath(name).read_text()
        for name in ("torch/exported.py", "python_state.py")
    )
    introduction, *_, code = _IMPORTS.split(ours)
    lines = {*"".join(_IMPORTS.findall(ours + shared)).splitlines()} - {""}
    others = (line for line in lines if "memviz" not in line)
    imports = sorted(others, key=lambda line: (line.startswith("from"), line))
    return "\n".join([introduction, *imports, "", code, _IMPORTS.split(shared)[-1]])
