"""A plan as `torch.utils.checkpoint` code. Writing it needs no PyTorch."""

import ast
from dataclasses import replace
from importlib.resources import files
from pprint import pformat
from string import Template

from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.planning.modules.choosing import CLOSE, default_blocks
from memviz.planning.modules.tree import ModuleTree
from memviz.simulation.profile import Profile, simulate
from memviz.structure.calls import calls_of
from memviz.support.errors import DepartureWarning, PlanError, warn
from memviz.support.files import FilePath, write_file
from memviz.support.units import format_size

_HEADER = "torch/export/header.py"
"""A template, with the imports of the whole file and all that a user may edit."""
_RUNTIME = (
    "torch/export/exported.py",
    "torch/checksums.py",
    "torch/export/segment_weights.py",
    "python_state.py",
)
_LINE_LENGTH = 100


def to_checkpoint_code(graph: Graph, plan: Plan | FilePath, path: FilePath | None = None) -> str:
    """Python source whose `add_checkpoints(model)` follows the plan with PyTorch alone.

    It states its own predicted peak, and is also written to `path`, if that is given.
    """
    graph = graph.as_planned(plan := replace(as_plan(plan), is_bare=False))
    tree, profile = ModuleTree(graph), simulate(graph, plan)
    segments = (exported := _exported(tree, profile)).plan.segments
    peak = format_size(exported.peak_bytes)
    if not 1 / CLOSE <= exported.peak_bytes / max(profile.peak_bytes, 1) <= CLOSE:
        warn(
            f"A checkpoint runs its whole segment at once, so this code takes {peak} where the "
            f"plan itself takes {format_size(profile.peak_bytes)}.",
            DepartureWarning,
        )
    policies = tree.policies(exported.plan)
    reading = [each[0] for each in segments if any(c.copied_inputs for c in calls_of(graph, each))]
    length = f" at length {graph.length:,}" if graph.length else ""
    header = Template(_source(_HEADER)).substitute(
        prediction=f"{exported.origin.heading} peak at batch {graph.batch}: {peak}.\n"
        f"That is for the eager step{length}. A compiled one keeps other tensors.",
        segments="".join(_row(list(each)) for each in segments),
        kept="".join(_row(policy, f"{name!r}: ") for name, policy in policies.items() if policy),
        reading="".join(map(_row, reading)),
    )
    code = header + "".join(_after_imports(_source(each)) for each in _RUNTIME)
    if path is not None:
        write_file(path, code.encode())
    return code


def as_exported(graph: Graph, plan: Plan) -> Profile:
    """The figures of its code. It is a `PlanError` if it can have none."""
    return _exported(ModuleTree(graph), simulate(graph, replace(plan, is_bare=False)))


def _exported(tree: ModuleTree, profile: Profile) -> Profile:
    exported = profile if profile.plan.segments else _as_checkpoints(tree, profile)
    for segment in exported.plan.segments:
        tree.require_safe(segment)
    return exported


def _as_checkpoints(tree: ModuleTree, profile: Profile) -> Profile:
    """Whole modules if the plan is made of those, or else blocks that keep what it keeps."""
    graph, rerun = profile.graph, profile.rerun
    if (segments := tree.segments(rerun)) is not None:
        return simulate(graph, replace(profile.plan, segments=segments))
    for blocks in default_blocks(graph, tree, graph.select(())):
        used = [each for each in blocks.segments if rerun[tree.dropped(each)].any()]
        kept = [at for each in used for at in blocks.keepable[each] if not rerun[at]]
        exported = simulate(graph, blocks.plan_keeping(used, kept))
        if exported.plan.segments and exported.peak_bytes <= CLOSE * profile.peak_bytes:
            return exported
    raise PlanError(
        "The plan does not recompute whole modules, and torch.utils.checkpoint cannot reach its "
        f"{format_size(profile.peak_bytes)} by keeping what it keeps. `module_plan` with a budget "
        "makes plans that it can follow."
    )


def _row(value: object, key: str = "") -> str:
    lead = f"    {key}"
    lines = pformat(value, width=_LINE_LENGTH - len(lead) - 1, compact=True).splitlines()
    return "\n" + lead + f"\n{' ' * len(lead)}".join(lines) + ","


def _after_imports(source: str) -> str:
    statements = ast.parse(source).body
    *_, last = (each for each in statements if isinstance(each, ast.Import | ast.ImportFrom))
    return "".join(source.splitlines(keepends=True)[last.end_lineno :])


def _source(path: str) -> str:
    return files("memviz.frameworks").joinpath(path).read_text(encoding="utf-8")
