import copy
import gc
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_networks import NETWORKS, Case, energy, measured_peak, residual, tied

import memviz as mv
from memviz.frameworks import standin

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _reproducible(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    torch.manual_seed(0)


def trace(case, **options):
    return mv.trace(case.module, case.inputs, loss=case.loss, **options)


def everything(graph):
    return graph.plan_for(graph.topology.recomputable)


def outcome(case, prepare, train):
    """All that training changes, from the same start."""
    case = case._replace(module=copy.deepcopy(case.module))
    torch.manual_seed(1)
    train(case, prepare(case.module))
    random = torch.cuda.get_rng_state() if case.device == "cuda" else torch.get_rng_state()
    gradients = {f"{n}.grad": each.grad for n, each in case.module.named_parameters()}
    return {**case.module.state_dict(), **gradients, "random state": random}


def assert_trains_alike(case, prepare, train=Case.step):
    plain, planned = outcome(case, lambda module: module, train), outcome(case, prepare, train)
    tolerance = 1e-5 if case.device == "cuda" else 0  # some CUDA kernels sum in any order
    torch.testing.assert_close(planned, plain, rtol=tolerance, atol=tolerance)


def under(plan):
    return lambda module: mv.apply(module, plan)


@pytest.mark.values
@pytest.mark.parametrize("name", ["mobilenet", "gpt2", "two-way lstm", "tied", "checkpointed"])
def test_recomputing_everything_changes_nothing(name, device):
    case = NETWORKS[name](1).on(device)
    assert_trains_alike(case, under(everything(trace(case))))


class Awkward(nn.Module):
    """Writes through views, changing buffers, random numbers and a function of its own."""

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_dirty(x)
            x.detach().numpy()[:] *= 2
            return x

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.cell, self.norm = nn.GRUCell(8, 8), nn.InstanceNorm1d(4, track_running_stats=True)
        self.last = nn.Sequential(nn.Linear(8, 8), nn.RReLU(), nn.SiLU(True), nn.BatchNorm1d(8))
        self.register_buffer("average", torch.zeros(8))

    def forward(self, x):
        x = self.first(x) + self.average
        self.average.lerp_(x.detach().mean(0), 0.1)
        doubled = self.Doubled.apply(x + 1)
        x[:, :4].mul_(3)
        x = self.cell(x.sin(), (doubled + torch.randn_like(x)).cos())
        x = self.norm(x.view(-1, 4, 2)).flatten(1)
        return self.last(self.last(x))


@pytest.fixture(scope="module")
def awkward():
    case = Case(Awkward(), (torch.randn(6, 8),), energy)
    return case, trace(case, real=True)


def two_forwards_then_backward_twice(case, model):
    loss = case.loss(model(*case.inputs)) + case.loss(model(*case.inputs))
    loss.backward(retain_graph=True)
    loss.backward()


@settings(max_examples=40)
@given(st.integers(0, 1 << 30), st.sampled_from([Case.step, two_forwards_then_backward_twice]))
def test_any_plan_gives_the_same_results(awkward, seed, train):
    case, graph = awkward
    random = np.random.default_rng(seed)
    chosen = random.random(graph.topology.forward_count) < random.uniform(0.3, 1.1)
    keys = frozenset(np.array(graph.topology.keys)[chosen].tolist())  # pinned ones too
    assert_trains_alike(case, under(mv.Plan(keys, graph.topology.fingerprint)), train)


@pytest.mark.parametrize("seed", range(6))
def test_any_plan_takes_the_predicted_memory(seed):
    case = residual(8, 32)
    graph = trace(case)
    plan = graph.plan_for(np.random.default_rng(seed).random(graph.topology.forward_count) < 0.7)
    measured = case.peak(mv.apply(case.module, plan))
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("build", [residual, tied])
def test_a_loop_with_autocast_accumulation_and_other_sizes(build):
    def loop(case, model):
        optimizer = torch.optim.Adam(model.parameters())
        for sizes in ((4, 16), (3, 24), (2, 8)):
            optimizer.zero_grad()
            for _ in range(2):
                build(*sizes)._replace(module=case.module).step(model, torch.bfloat16)
            optimizer.step()

    case = build()
    assert_trains_alike(case, under(everything(trace(case, autocast="bfloat16"))), loop)


def test_second_derivatives_are_the_same():
    def penalty(case, model):
        [x] = inputs = [each.clone().requires_grad_() for each in case.inputs]
        [slope] = torch.autograd.grad(case.loss(model(*inputs)), x, create_graph=True)
        slope.square().sum().backward()

    case = residual()
    assert_trains_alike(case, under(everything(trace(case))), penalty)


def test_a_departure_warns_once_and_stays_right():
    def evaluate(case, model):
        model.eval()
        with torch.no_grad():
            model(*case.inputs)
        case.step(model), case.step(model)

    case = residual()
    plan = everything(trace(case))
    with pytest.warns(mv.DepartureWarning, match="where the plan has 1.body.3") as caught:
        assert_trains_alike(case, under(plan), evaluate)
    assert [warning.filename for warning in caught] == [str(ROOT / "tests/torch_networks.py")]


@pytest.mark.parametrize("name", ["1.last.weight", "0.weight", "0.bias"])
def test_a_weight_changed_before_backward_raises(name):
    case = residual()
    loss = case.loss(mv.apply(case.module, everything(trace(case)))(*case.inputs))
    with torch.no_grad():
        case.module.get_parameter(name).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_planned_module_shares_the_state_and_the_original_is_untouched():
    case = residual(8, 32)
    plain, graph = case.peak(), trace(case)
    planned = mv.apply(case.module, mv.module_plan(graph))
    assert isinstance(planned, nn.Sequential)
    ours, theirs = (each.state_dict(keep_vars=True) for each in (planned, case.module))
    assert [(n, id(each)) for n, each in ours.items()] == [(n, id(e)) for n, e in theirs.items()]
    assert case.peak() == plain == case.peak(mv.apply(planned, mv.Plan()))
    for twin in (copy.deepcopy(planned), pickle.loads(pickle.dumps(planned))):
        assert case._replace(module=twin).peak() == case.peak(planned) < 0.6 * plain


def test_a_generated_method_belongs_to_no_package():
    exec("def describe(self): return 'generated'", members := {})
    module = type("Generated", (nn.Sequential,), members)(nn.Linear(8, 8), nn.GELU(), nn.Tanh())
    planned = mv.apply(module, everything(mv.trace(module, (x := torch.randn(4, 8),))))
    assert planned.describe() == "generated"
    gradients = (torch.autograd.grad(each(x).sum(), module[0].weight) for each in (planned, module))
    assert torch.equal(*(each for (each,) in gradients))


def test_a_forward_pass_without_backward_leaves_nothing_behind():
    case = residual(8, 32)
    planned = mv.apply(case.module, mv.module_plan(trace(case)))

    def forward(times):
        return measured_peak(lambda: [planned(*case.inputs).shape for _ in range(times)])

    gc.disable()
    try:
        assert forward(5) == forward(1)
    finally:
        gc.enable()


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_graph_and_plan_of_each_format_still_serve(version):
    graph = mv.Graph.load(ROOT / f"tests/samples/torch-graph-{version}.json.gz")
    plan, case = mv.Plan.load(ROOT / f"tests/samples/torch-plan-{version}.json"), residual(8, 32)
    measured = case.peak(mv.apply(case.module, plan))
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(measured, rel=0.1)
    assert mv.simulate(trace(case), plan).peak_bytes == pytest.approx(measured, rel=0.05)
    assert measured < case.peak() / 2


def test_a_plan_for_another_model_is_refused():
    plan = everything(trace(residual(blocks=3)))
    with pytest.raises(mv.PlanError, match="3 Residual where this one has 4"):
        mv.apply(residual(blocks=4).module, plan)
    with pytest.raises(mv.ModelError, match="then wrap the result in DataParallel"):
        mv.apply(nn.DataParallel(residual(blocks=3).module), plan)


@pytest.fixture
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))


@pytest.fixture
def _one_thread():
    """Fewer than a fresh process takes. A 1×1 convolution then runs another kernel."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.values
@pytest.mark.usefixtures("_one_thread")
def test_measure_confirms_the_saving_and_the_values(device):
    case = residual(*((64, 128) if device == "cuda" else (8, 32)))
    workload = mv.Workload(case.module, case.inputs, loss=case.loss, optimizer="adam")
    plan = mv.search_plan(mv.trace(workload, device=device), effort="quick", progress=False)
    result = mv.measure(workload, plan, device=device, steps=1, calibrate=True, progress=False)
    assert result.measured_bytes < result.plain.measured_bytes / 2
    for run in result.runs.values():
        for part, predicted in run.predicted.items():
            assert run.measured[part] == pytest.approx(predicted, rel=0.05)
        assert run.reserved_bytes is None if device == "cpu" else run.reserved_bytes > 0
    errors = result.gradient_error, result.statistics_error, result.weight_error
    assert max(errors) <= (1e-2 if device == "cuda" else 0)
    assert result.planned.predicted_slowdown > 0
    assert all(each.grad is None for each in case.module.parameters())


def test_the_batch_that_fit_finds_really_fits():
    capacity = mv.parse_size("40MiB")
    found = mv.fit(trace(residual(16, 32)), capacity, effort="quick", progress=False)
    assert found.planned_batch > 2 * found.batch > 0
    case = residual(found.planned_batch, 32)
    total = case.peak(mv.apply(case.module, found.plan)) + found.profile.graph.resident_bytes
    assert total == pytest.approx(capacity, rel=0.05)


@pytest.mark.cuda
@pytest.mark.any_card
@pytest.mark.usefixtures("_importable")
def test_the_commands_work_without_mxnet_or_jupyter(tmp_path):
    for absent in ("mxnet", "ipywidgets", "anywidget", "IPython", "pygraphviz"):
        (tmp_path / f"{absent}.py").write_text(f"raise ModuleNotFoundError(name={absent!r})")
    (tmp_path / "net.py").write_text(
        "import memviz as mv\nfrom torch_networks import tied\n"
        "def build():\n    case = tied()\n    return mv.Workload(*case[:2], loss=case.loss)"
    )

    def run(command, *more):
        words = [command, "net.py:build", "--device", "cuda", "--batch", "32", "--json", *more]
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "memviz", *words], cwd=tmp_path)
        )

    planned = run("plan", "--effort", "quick", "--out", "plan.json")
    seen = run("measure", "--plan", "plan.json", "--steps", "1")
    assert seen["predicted_bytes"] == planned["peak_bytes"]
    figure = seen["rehearsed_bytes" if standin.log() else "measured_bytes"]
    assert figure == pytest.approx(planned["peak_bytes"], rel=0.05)
    assert seen["device"].startswith("cuda")
