"""Exported checkpoints: the same training as without them, in the peak that is shown for them."""

import ast
import copy
import gc
import runpy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch_networks import NETWORKS, Case, energy, measured_peak, residual
from torch_quirks import LOOPS, NEED_A_REAL_RUN, QUIRKS, network, offloading, outcome, rows

import memviz as mv

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

REFUSED = {
    "renormalised": "uses 1.inner.weight, which the step changes",
    "clipped weight": "uses 1.inner.weight, which the step changes",
    "binarized weight": "replaces the `.data`",
    "binarized after saving": "replaces the `.data`",
    "slope inside": "is differentiated within the step",
    "side result": "computes a result that the loss does not use",
    "grad": "calls torch.func",
}


def trace(case, **options):
    return mv.trace(case.module, case.inputs, loss=case.loss, **options)


def exported(graph, plan):
    names = {}
    exec(mv.to_checkpoint_code(graph, plan), names)
    return names["add_checkpoints"]


def peak_with(case, add_checkpoints):
    return case._replace(module=add_checkpoints(copy.deepcopy(case.module))).peak()


@pytest.mark.parametrize("name", QUIRKS)
def test_each_quirk_trains_the_same_in_every_loop_or_is_refused_by_name(name):
    module = network(names := (name, name))
    graph = mv.trace(module, (x := rows(module),), real=name in NEED_A_REAL_RUN)
    if name in REFUSED:
        with pytest.raises(mv.PlanError, match=f"cannot run 1 twice: it {REFUSED[name]}"):
            exported(graph, mv.module_plan(graph, "1"))
    plan = mv.module_plan(graph)
    assert len(plan.segments) == (1 if name in REFUSED else 3)
    add_checkpoints = exported(graph, plan)
    for loop in (each for each in LOOPS if (each, name) != (offloading, "grad")):
        plain, planned = (outcome(names, each, loop) for each in (lambda x: x, add_checkpoints))
        torch.testing.assert_close(planned, plain, rtol=0, atol=0)
    measured = measured_peak(lambda: add_checkpoints(module)(x).sum().backward())
    assert 0.98 < mv.simulate(graph, plan).peak_bytes / measured < 1.1


class Branches(nn.Module):
    """A checkpoint holds all branches at once, where a replay makes one at a time."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, 32, 256) / 16)

    def forward(self, x):
        return sum((x @ each).sin() @ each.T for each in self.weights).relu_()


def branching():
    return Case(nn.Sequential(*(Branches() for _ in range(3))), (torch.randn(2048, 32),), energy)


def llama():
    case = NETWORKS["llama"](1)
    return case._replace(inputs=case.inputs | {"use_cache": False})


@pytest.mark.parametrize(
    "build", [lambda: NETWORKS["unet"](1), branching, llama], ids=["unet", "branching", "llama"]
)
def test_the_peak_that_is_shown_is_the_peak_that_it_has(build):
    plan = mv.module_plan(graph := trace(case := build()))
    shown, measured = mv.simulate(graph, plan).peak_bytes, peak_with(case, exported(graph, plan))
    assert shown == pytest.approx(measured, rel=0.02)
    assert f"at batch {graph.batch}: {mv.format_size(shown)}." in mv.to_checkpoint_code(graph, plan)
    assert measured < 0.8 * case.peak()
    applied = case.peak(mv.apply(case.module, plan))
    assert applied == pytest.approx(mv.simulate(graph, plan.as_applied()).peak_bytes, rel=0.02)
    assert applied < 1.05 * shown


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return self.narrow(self.wide(x).sin().relu())


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.down, self.up, self.exit = (Stage() for _ in range(4))

    def forward(self, x):
        top = self.entry(x)
        return self.exit(self.up(self.down(top)) + top)


def flat():
    layers = ((nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True)) for _ in range(12))
    return nn.Sequential(*(each for layer in layers for each in layer))


@pytest.mark.parametrize(
    "build",
    [Hourglass, lambda: nn.Sequential(Hourglass(), nn.Tanh()), flat],
    ids=["attributes", "all in one numbered module", "one flat Sequential"],
)
def test_blocks_are_found_where_no_list_has_them(build):
    graph = trace(case := Case(build(), (torch.randn(2048, 16),), energy))
    plain = case.peak()
    for budget in (None, int(0.8 * plain)):
        add_checkpoints = exported(graph, plan := mv.module_plan(graph, budget=budget))
        measured = peak_with(case, add_checkpoints)
        assert measured == pytest.approx(mv.simulate(graph, plan).peak_bytes, rel=0.03)
        assert measured < (1.03 * budget if budget else 0.6 * plain)
        models = copy.deepcopy(case.module), add_checkpoints(copy.deepcopy(case.module))
        for model in models:
            case.loss(model(*case.inputs)).backward()
        gradients = ([each.grad for each in model.parameters()] for model in models)
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_budget_takes_no_more_whole_blocks_than_it_needs():
    graph = mv.zoo.graph("torch:llama-3-8b-lora").at(keep_output=False)
    first = [f"*.layers.{number}" for number in range(19)]
    plan = mv.module_plan(graph, first)
    budget = mv.simulate(graph, plan).peak_bytes
    assert mv.simulate(graph, mv.module_plan(graph, first[:-1])).peak_bytes > budget
    assert mv.module_plan(graph, budget=budget, whole=True).segments == plan.segments


def test_exported_code_needs_no_memviz_and_finds_the_modules_of_a_plan(tmp_path):
    case = residual(8, 32, blocks=8)
    graph = trace(case)
    budget = int(0.7 * mv.simulate(graph).peak_bytes)
    pairs = graph.select(["[1-4].*"]) & ~graph.select(["2.relu", "4.relu"])
    mv.module_plan(graph).save(tmp_path / "plan.json")
    for plan, segments in (
        (tmp_path / "plan.json", [[str(n)] for n in range(1, 9)]),
        (mv.module_plan(graph).as_applied(), [[str(n)] for n in range(1, 9)]),
        (mv.module_plan(graph, budget=budget, whole=True), [["1"], ["2"], ["3"], ["4"]]),
        (graph.plan_for(pairs), [["1", "2"], ["3", "4"]]),
    ):
        assert "memviz" not in mv.to_checkpoint_code(graph, plan, tmp_path / "exported.py")
        code = runpy.run_path(str(tmp_path / "exported.py"))
        assert code["SEGMENTS"] == segments
        measured = peak_with(case, code["add_checkpoints"])
        assert measured == pytest.approx(mv.simulate(graph, plan).peak_bytes, rel=0.05)
    with pytest.warns(mv.DepartureWarning, match="runs its whole segment at once"):
        mv.to_checkpoint_code(graph, graph.plan_for(graph.select("relu")))
    with pytest.raises(mv.PlanError, match="does not recompute whole modules"):
        mv.to_checkpoint_code(graph, mv.search_plan(graph, effort="quick"))
    with pytest.raises(mv.BudgetError, match="whole modules reaches"):
        mv.module_plan(graph, budget="1MiB")


def test_exported_code_is_one_tidy_module_that_imports_only_pytorch():
    graph = mv.zoo.graph("torch:llama-3-8b-lora")
    code = mv.to_checkpoint_code(graph, mv.module_plan(graph, keep=["mm", "attention"]))
    lint = [sys.executable, "-m", "ruff", "check", "--ignore-noqa", "-"]
    linted = subprocess.run(lint, input=code, text=True, capture_output=True)
    assert linted.returncode == 0, linted.stdout
    body = ast.parse(code).body
    imported = {each.module for each in body if isinstance(each, ast.ImportFrom)}
    imported |= {each.names[0].name for each in body if isinstance(each, ast.Import)}
    assert {each.partition(".")[0] for each in imported} - sys.stdlib_module_names == {"torch"}
    defined = [each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    defined += [each.targets[0].id for each in body if isinstance(each, ast.Assign)]
    assert len(set(defined)) == len(defined)


def test_a_run_of_modules_keeps_their_hooks_and_those_without_operators():
    def build():
        torch.manual_seed(0)
        normalized = nn.utils.spectral_norm(nn.Linear(16, 16))
        middle = nn.Linear(8, 8), nn.Tanh(), nn.Flatten(), normalized, nn.SiLU(), nn.Linear(16, 4)
        return nn.Sequential(nn.Linear(8, 8), *middle)

    graph = mv.trace(build(), (x := torch.randn(4096, 2, 8),))
    plan = graph.plan_for(graph.select(["1", "2", "4", "5"]))
    assert "['1', '2', '3', '4', '5', '6']" in mv.to_checkpoint_code(graph, plan)
    models = build(), exported(graph, plan)(build())
    for model in models:
        (model(x).square().sum() + model(x).sum()).backward()
    gradients = ([each.grad for each in model.parameters()] for model in models)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


class Up(nn.Linear):
    calls = 0

    def forward(self, x, skips, state):
        state["depth"] += 1
        return (super().forward(x + skips.pop() + state["box"].last) * state["depth"]).sin().cos()


class Decoder(nn.Module):
    def __init__(self, kind=Up):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up = nn.Linear(8, 8), nn.ModuleList(kind(8, 8) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        skips, state = [x + n for n in range(3)], {"depth": 0, "box": SimpleNamespace(last=x)}
        for block in self.up:
            state["box"].last = x = block(x, skips, state)
        return x


def test_arguments_that_are_changed_on_the_way_give_the_same():
    graph = mv.trace(Decoder(), (x := torch.randn(64, 8),))
    models = Decoder(), exported(graph, plan := mv.module_plan(graph))(Decoder())
    for model in models:
        model(x).sum().backward()
    gradients = ([each.grad for each in model.parameters()] for model in models)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert len(plan.segments) == 3


class Counted(Up):
    def forward(self, x, *rest):
        Up.calls += 1
        return super().forward(x * Up.calls, *rest)


def test_state_that_is_not_put_back_stops_the_step_and_is_named():
    graph = mv.trace(model := Decoder(Counted), (x := torch.randn(64, 8),))
    with pytest.raises(RuntimeError, match=r"up\.\d gave other values when it ran again"):
        exported(graph, mv.module_plan(graph))(model)(x).sum().backward()


@pytest.mark.parametrize("with_backward", [False, True])
def test_nothing_piles_up_from_step_to_step(with_backward):
    module = network(("spectral norm", "batch norm", "remembering"))
    graph = mv.trace(module, (x := rows(module),))
    exported(graph, mv.module_plan(graph))(module)

    def steps(count):
        for _ in range(count):
            module(x).sum().backward() if with_backward else module(x)

    gc.disable()
    try:
        many, few = (measured_peak(partial(steps, count)) for count in (8, 3))
    finally:
        gc.enable()
    assert many < 1.5 * few


def test_a_replica_runs_on_its_own_weights():
    graph = trace(case := branching())
    block = exported(graph, mv.module_plan(graph))(case.module)[0]
    replica = block._replicate_for_data_parallel()
    replica.weights = torch.zeros_like(block.weights)
    assert not replica(*case.inputs).any()
    assert block(*case.inputs).any()


def test_a_plan_that_checkpoints_follow_at_another_peak_says_so():
    graph = trace(case := branching())
    with pytest.warns(mv.DepartureWarning, match="whole segment at once") as caught:
        add_checkpoints = exported(graph, mv.module_plan(graph).as_applied())
    stated = mv.parse_size(str(caught[0].message).split("takes ")[1].split(" where")[0])
    assert stated == pytest.approx(peak_with(case, add_checkpoints), rel=0.02)


def test_a_cache_is_refused_with_the_way_out_and_the_plan_still_applies():
    plan = mv.module_plan(graph := trace(case := NETWORKS["gpt2"](1)))
    with pytest.raises(mv.PlanError, match=r"transformer.h.0 twice.*use_cache=False"):
        mv.to_checkpoint_code(graph, plan)
    measured = case.peak(mv.apply(case.module, plan))
    assert measured == pytest.approx(mv.simulate(graph, plan).peak_bytes, rel=0.02)


class Fused(nn.Linear):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0]

    def forward(self, x):
        return self.Sine.apply(self.Sine.apply(super().forward(x))) + x


def test_apply_says_where_only_the_checkpoints_reach_the_peak():
    case = Case(nn.Sequential(*(Fused(64, 64) for _ in range(8))), (torch.randn(2048, 64),), energy)
    plan = mv.module_plan(graph := trace(case))
    measured = peak_with(case, exported(graph, plan))
    assert measured == pytest.approx(mv.simulate(graph, plan).peak_bytes, rel=0.05)
    with pytest.warns(mv.DepartureWarning, match="only a checkpoint can run again"):
        assert case.peak(mv.apply(case.module, plan)) > 1.5 * measured


def test_a_weight_changed_before_backward_raises():
    graph = trace(case := residual())
    loss = case.loss(exported(graph, mv.module_plan(graph))(case.module)(*case.inputs))
    with torch.no_grad():
        case.module[1].last.bias.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation: a weight of 1"):
        loss.backward()


def test_a_graph_of_format_1_still_exports():
    graph = mv.Graph.load(Path(__file__).parent / "samples/torch-graph-1.json.gz")
    case = residual(8, 32)
    plan = mv.module_plan(graph)
    assert plan.segments == (("1",), ("2",), ("3",), ("4",))
    measured = peak_with(case, exported(graph, plan))
    # The sample has the scratch of the machine that traced it, so a new trace gives the figure.
    assert measured == pytest.approx(mv.simulate(trace(case), plan).peak_bytes, rel=0.02)


def test_a_block_with_side_effects_compiles_whole_and_has_them_once():
    class Noting(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.hidden = self[0](x).tanh()
            return self[1](self.hidden)

    plain = nn.Sequential(*(Noting(nn.Linear(8, 64), nn.Linear(64, 8)) for _ in range(2)))
    graph, planned = mv.trace(plain, (x := torch.randn(32, 8),)), copy.deepcopy(plain)
    blocks = replace(mv.Plan(fingerprint=graph.plan.fingerprint), segments=(("0",), ("1",)))
    exec(mv.to_checkpoint_code(graph, blocks), names := {})
    names["add_checkpoints"](planned)
    for model, call in (
        (plain, plain),
        (planned, torch.compile(planned, backend="aot_eager", fullgraph=True)),
    ):
        (call(x).sum() + model[0].hidden.square().sum()).backward()
    assert [each.calls for each in planned] == [1, 1]
    torch.testing.assert_close(*([w.grad for w in e.parameters()] for e in (plain, planned)))
