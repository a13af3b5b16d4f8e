"""The `memviz` command."""

import io
import json
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import memviz as mv
from memviz import lab as notebooks
from memviz import models, sources
from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.workload import OPTIONS, Option, Workload
from memviz.frameworks import dispatch
from memviz.frameworks.script.reports import STEADY
from memviz.planning.bound import is_close
from memviz.simulation.profile import Profile, time_in_words
from memviz.sizing.verdicts import without_limit
from memviz.support.errors import MemvizError, UsageError
from memviz.support.files import (
    FilePath,
    require_replaceable,
    same_file,
    standard_stream,
    write_file,
)
from memviz.support.units import Shape, format_size, parse_shape

app = typer.Typer(
    help="See where a neural network's training memory goes, and cut it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(flag: str, metavar: str | None, explanation: str) -> Any:
    # A file to write need not be readable, as a pipe shows.
    return typer.Option(flag, metavar=metavar, help=explanation, show_default=False, readable=False)


_MODEL_FORMS = (
    "A zoo name, a symbol file or its prefix, a saved graph or run, file.py:function, hf:NAME, "
    "timm:NAME or a folder with a config.json."
)
Words = list[str] | None
Effort = Annotated[str, _option("--effort", "LEVEL", "quick, normal (the default) or thorough.")]
PlanOut = Annotated[Path | None, _option("--out", "FILE", "Save the plan.")]
SymbolOut = Annotated[Path | None, _option("--save-symbol", "FILE", "Save the planned symbol.")]
Keep = Annotated[Words, _option("--keep", "PATTERN", "Layers never to recompute.")]


def _flag_of(option: Option[Any]) -> Parameter:
    flag, _, value = option.flag.partition(" ")
    kind = {"": bool | None, "N": int | None, "PATTERN": list[str] | None}.get(value, str | None)
    explanation = option.help.removeprefix("Without it, ")
    described = _option(flag, value or None, explanation[0].upper() + explanation[1:])
    default, annotation = None, Annotated[kind, described]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


@dataclass
class Subject:
    """The model that a command is about. Its fields and the options' flags are shared arguments."""

    options: dict[str, Any]
    model: Annotated[str, typer.Argument(help=_MODEL_FORMS)]
    shapes: Annotated[Words, _option("--shape", "NAME=D,D,...", "An input's shape.")] = None
    modules: Annotated[Words, _option("--import", "MODULE", "Registers operators.")] = None
    plan_file: Annotated[Path | None, _option("--plan", "FILE", "A saved plan.")] = None
    as_json: Annotated[bool, _option("--json", None, "Print one JSON object.")] = False

    @cached_property
    def plan(self) -> Plan | None:
        return Plan.load(self.plan_file) if self.plan_file else None

    @cached_property
    def asked(self) -> Workload:
        """With the model still by its name, since a name of the zoo needs no framework."""
        for module in self.modules or ():
            sources.import_registrations(module)
        return Workload(self.model, self._inputs(), **self.options)

    @cached_property
    def workload(self) -> Workload:
        return sources.opened(self.asked)

    @cached_property
    def traceable(self) -> Workload:
        return self.asked if sources.is_preset_name(self.model) else self.workload

    @cached_property
    def graph(self) -> Graph:
        return models.trace_for(self.traceable, None, {}, plan=self.plan)

    def protect(self, outputs: dict[str, Path | None]) -> None:
        _protect([self.model, f"{self.model}-symbol.json", self.plan_file], outputs)

    def _inputs(self) -> dict[str, Shape] | None:
        parts = [given.rpartition("=") for given in self.shapes or ()]
        return {
            name.strip(): parse_shape(shape, name or "data") for name, _, shape in parts
        } or None


def _protect(inputs: list[FilePath | None], outputs: dict[str, Path | None]) -> None:
    """Refuse, before the long work, a file to save that would replace what it must not."""
    taken = [each for each in inputs if each and os.path.isfile(os.path.expanduser(each))]
    for kind, path in outputs.items():
        if path is None or standard_stream(path):
            continue
        if any(same_file(path, each) for each in taken):
            raise UsageError(
                f"{path} is an input of this command, or its other output. Choose another name."
            )
        require_replaceable(path, kind)
        taken.append(path)


class Answer(NamedTuple):
    text: str
    figures: dict[str, Any]
    status: int = 0


def _model_command(function: Callable[..., Answer]) -> None:
    """Register a command whose first parameter is spread into the arguments of `Subject`."""
    _, *shared = signature(Subject).parameters.values()
    _, *own = signature(function).parameters.values()
    flags = [_flag_of(option) for option in OPTIONS.values() if option.flag]

    @wraps(function)
    def command(**arguments: Any) -> None:
        options = {
            flag.name: not OPTIONS[flag.name].default if value is True else value
            for flag in flags
            if (value := arguments.pop(flag.name)) not in (None, [])
        }
        subject = Subject(options, **{each.name: arguments.pop(each.name) for each in shared})
        with redirect_stdout(sys.stderr):  # a user's model may print
            answer = function(subject, **arguments)
        saved = (each for each in arguments.values() if isinstance(each, Path))
        output = sys.stderr if 1 in map(standard_stream, saved) else sys.stdout
        print(json.dumps(answer.figures) if subject.as_json else answer.text, file=output)
        raise typer.Exit(answer.status)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared, *flags)]
    vars(command)["__signature__"] = Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    app.command()(command)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Option(help="For the notebooks.")] = Path("memviz-notebooks"),
) -> None:
    """Open the notebooks in JupyterLab, which gets any other options."""
    first, *_ = notebooks.hand_out_notebooks(folder)
    if note := dispatch.named("mxnet").choose_device("auto")[1]:
        print(f"Real runs will use the CPU. {note}", file=sys.stderr)
    if not {"--version", "--help-all"} & set(context.args):
        notebooks.compile_ahead()
    notebooks.open_lab(first, context.args)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", show_default=False)],
    is_module: Annotated[bool, _option("-m", None, "The script is a module's name.")] = False,
    gpu: Annotated[str | None, _option("--gpu", "NAME", "Rehearse for this card.")] = None,
    device: Annotated[str, _option("--device", "cpu", "And only predict for --gpu.")] = "auto",
    cards: Annotated[int, _option("--cards", "N", "As one rank of so many.")] = 1,
    steps: Annotated[str, _option("--steps", "N|all", "By default, until steady.")] = STEADY,
    plan: Annotated[Path | None, _option("--plan", "FILE", "Put it on the model.")] = None,
    out: Annotated[Path | None, _option("--out", "FILE", "Save the run.")] = None,
    html: Annotated[Path | None, _option("--html", "FILE", "Save a page to explore.")] = None,
    ways: Annotated[bool, _option("--ways", None, "If it fails, rank every way out.")] = False,
    as_json: Annotated[bool, _option("--json", None, "Print one JSON object.")] = False,
) -> None:
    """Run a PyTorch script unchanged, and say whether it fits and what holds its memory.

    The exit status is 0 if it fits, 1 if it does not, 3 without a verdict, or else the script's.
    """
    _protect([command[0], plan], {"run": out, "page": html})
    if steps not in (STEADY, "all") and not steps.isdecimal():
        raise UsageError(f"--steps takes a number, or all, and not {steps!r}.")
    script, *arguments = ["-m"] * is_module + command
    count = {"all": None, STEADY: STEADY}[steps] if steps.isalpha() else int(steps)
    is_piped = 1 in (standard_stream(each) for each in (out, html) if each)
    output = sys.stderr if as_json or is_piped else None
    if gpu and device != "cpu":
        print("memviz: this is a rehearsal, so any loss it prints is made up.", file=sys.stderr)
    result = mv.run(
        script,
        arguments,
        gpu=gpu,
        device=device,
        steps=count,
        plan=plan,
        cards=cards,
        graphs=bool(out),
        ways=ways,
        output=output,
    )
    text = json.dumps(result.figures()) if as_json else f"\n{result!r}"
    if ways and result.ways and not as_json:
        text = f"\n{replace(result, advice='')!r}\n\n{result.ways!r}"
    print(text, file=sys.stderr if is_piped else sys.stdout, flush=True)
    if out:
        result.save(out)
    if html and result.timeline:
        mv.explore(replace(result, graphs={})).save_html(html)  # the run itself, and no sliders
    failure = result.exit_status if result.exit_status >= 0 else 128 - result.exit_status
    raise typer.Exit({True: 0, False: 1, None: failure or 3}[result.fits])


@_model_command
def report(
    subject: Subject,
    html: Annotated[Path | None, _option("--html", "FILE", "Save a page to explore.")] = None,
) -> Answer:
    """Predict one step's memory."""
    subject.protect({"page": html})
    if html:
        mv.explore(subject.graph, plan=subject.plan).save_html(html)
    profile = mv.simulate(subject.graph, subject.plan)
    stages = mv.layers(subject.graph, subject.plan, by="stage")
    parts = without_limit(profile).breakdown()
    return Answer(f"{_summary(profile)}\n\n{parts!r}\n\n{stages!r}", _figures(profile))


@_model_command
def plan(
    subject: Subject,
    budget: Annotated[str | None, _option("--budget", "SIZE", "The most peak memory.")] = None,
    effort: Effort = "normal",
    keep: Keep = None,
    out: PlanOut = None,
    save_symbol: SymbolOut = None,
) -> Answer:
    """Find the quickest plan within a budget or, without one, the least memory."""
    subject.protect({"plan": out, "symbol file": save_symbol})
    if save_symbol:
        dispatch.framework_of(subject.workload)
    graph, start = subject.graph, [subject.plan] if subject.plan else []
    found = mv.search_plan(graph, budget, effort, keep=keep or (), start=start)
    if out:
        found.save(out)
    if save_symbol:
        framework = dispatch.framework_of(subject.workload)
        text = framework.planned_text(subject.workload, found)
        write_file(save_symbol, text.encode())
    profile, bound = mv.simulate(graph, found), mv.lower_bound(graph)
    above = profile.peak_bytes / max(bound, 1) - 1
    gap = f" No plan can go below {format_size(bound)}; this one is {above:.0%} above."
    lines = [
        _summary(profile),
        f"Without a plan the peak is {format_size(mv.simulate(graph, Plan()).peak_bytes)}."
        + gap * is_close(graph),
        *([f"Checkpoints: {', '.join(found.checkpoints)}"] if found.checkpoints else []),
        *(f"Saved {target}" for target in (out, save_symbol) if target),
        *(["Train that symbol with MXNET_USE_FUSION=0."] if save_symbol else []),
    ]
    return Answer("\n".join(lines), _figures(profile))


@_model_command
def measure(
    subject: Subject,
    steps: Annotated[int, _option("--steps", "N", "Timed steps, after one to warm up.")] = 3,
    out: Annotated[Path | None, _option("--out", "FILE", "Save the measurement.")] = None,
) -> Answer:
    """Train with and without the plan, or rehearse that for a --gpu that is not here."""
    subject.protect({"measurement": out})
    result = mv.measure(subject.workload, plan=subject.plan, steps=steps)
    if out:
        result.save(out)
    if result.status != "ok":
        print(f"memviz: {result.status}: {result.problem}", file=sys.stderr)
    fields = ("origin", "predicted_bytes", "gradient_error", "device")
    figures = {field: getattr(result, field) for field in fields}
    figures[f"{result.origin}_bytes"] = result.measured_bytes
    return Answer(f"{result!r}\n\n{result.reconcile()!r}", figures, int(result.status != "ok"))


@_model_command
def fit(
    subject: Subject,
    capacity: Annotated[str, _option("--capacity", "SIZE", "Such as 16GiB, or a GPU's name.")],
    grow: Annotated[
        str | None, _option("--grow", "AXIS", "batch, length, resolution, cards.")
    ] = None,
    total_batch: Annotated[int | None, _option("--total-batch", "N", "Over all devices.")] = None,
    allowance: Annotated[str | None, _option("--allowance", "SIZE", "Set aside for CUDA.")] = None,
    effort: Effort = "normal",
    keep: Keep = None,
    out: PlanOut = None,
) -> Answer:
    """Find the largest batch, longest sequence or fewest cards, with and without a plan."""
    subject.protect({"plan": out})
    found = mv.fit(
        subject.traceable,
        capacity,
        grow=grow,
        plan=subject.plan,
        total_batch=total_batch,
        allowance=allowance,
        effort=effort,
        keep=keep or (),
    )
    if out:
        found.plan.save(out)
    fields = ["batch", "planned_batch", *(["devices", "planned_devices"] if total_batch else [])]
    fields += [found.grow, f"planned_{found.grow}"]
    figures = _figures(found.profile) | {field: getattr(found, field) for field in fields}
    towers = f"\n\n{found.towers()!r}" if total_batch and not found.graph.fixed_batch else ""
    return Answer(f"{found!r}{towers}", figures)


@_model_command
def ways(
    subject: Subject,
    capacity: Annotated[str | None, _option("--capacity", "SIZE", "Or a GPU's name.")] = None,
) -> Answer:
    """Rank the changes that would make it fit, each with its price and the line to change."""
    if subject.plan:
        raise UsageError("`ways` finds its own plans. Leave out --plan, or give it to `fit`.")
    is_plain_run = not subject.options and sources.saved_run(subject.model)
    found = mv.ways_out(subject.model if is_plain_run else subject.traceable, capacity)
    rows = found.table().reset_index().to_dict("records")
    return Answer(repr(found), {"cheapest": found.cheapest and found.cheapest.name, "ways": rows})


def _summary(profile: Profile) -> str:
    graph, verdict = profile.graph, without_limit(profile)
    lines = [
        f"{graph.name}, {', '.join(graph.sizes_in_words)}, {graph.parameters:,} parameters",
        f"{profile.origin.heading} peak {format_size(profile.peak_bytes)} "
        f"({format_size(profile.live_bytes)} live), {format_size(profile.total_bytes)} in total; "
        f"{profile.recompute:.0%} of the forward pass runs again, for "
        f"{time_in_words(profile)} on {graph.rates.device}.",
    ]
    if verdict.is_of_iteration:
        lines.append(f"A whole iteration: {verdict.iteration.figures_text}.")
    return "\n".join([*lines, graph.assumed])


def _figures(profile: Profile) -> dict[str, Any]:
    graph = profile.graph
    return without_limit(profile).figures() | {
        "parameters": graph.parameters,
        "assumed": graph.assumed,
    }


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"memviz: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe has few characters
    try:
        app()
    except MemvizError as error:
        print(f"memviz: {error}", file=sys.stderr)
        sys.exit(2)
