"""Predictions against the card in this machine, or against the stand-in for one."""

import gc
from functools import partial
from itertools import product

import pytest
import torch
from torch_networks import NETWORKS, Case, peaks_on_the_card, residual

import memviz as mv
from memviz.frameworks import standin, worker
from memviz.frameworks.torch.kernels.attention import kernel_by_rule
from memviz.frameworks.torch.kernels.kernel_probe import ATTENTION_KERNELS
from memviz.support.cards import STAND_IN_MARK

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::memviz.PredictionWarning")]

MIB = 1 << 20
WITH_AUTOCAST = {"convnext", "gpt2", "lstm", "resnet18", "vit"}
ON_ONE_CARD = {"bert", "convnext", "mobilenet", "tied", "unet", "vit"}
"""Their convolutions and attention are of the kinds that other networks bring to every card."""


def traced_without_a_card(name, gpu, autocast):
    case, options = NETWORKS[name](16), {"optimizer": "adamw", "keep_output": True}
    assert not torch.cuda.is_available()
    graph = mv.trace(*case[:2], loss=case.loss, gpu=gpu, autocast=autocast, **options)
    plans = mv.Plan(), mv.search_plan(graph, effort="quick", progress=False)
    for plan in plans:
        iteration = mv.simulate(graph, plan).iteration
        yield plan, iteration.allocated_bytes, iteration.reserved_bytes


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.any_card] * (n in ON_ONE_CARD)) for n in NETWORKS]
)
def test_a_prediction_made_without_the_card_holds_on_it(name, monkeypatch):
    monkeypatch.setattr(worker, "_MOST_IDLE_BYTES", 2048 * MIB)  # one child traces them all
    gpu = torch.cuda.get_device_name().removesuffix(STAND_IN_MARK)
    narrow = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    autocast, case = narrow if name in WITH_AUTOCAST else None, NETWORKS[name](16)
    job = partial(traced_without_a_card, name, gpu, autocast)
    for plan, *predicted in list(
        worker.stream(job, {"CUDA_VISIBLE_DEVICES": ""}, 300, shared=True)
    ):
        prepare = partial(mv.apply, plan=plan) if plan.recomputed else None
        allocated, reserved = peaks_on_the_card(case, torch.optim.AdamW, prepare, autocast=autocast)
        assert predicted == [pytest.approx(allocated, rel=0.01), pytest.approx(reserved, rel=0.05)]


def biased(rows):
    layers = torch.nn.Linear(64, 1024), torch.nn.Linear(1024, 8)
    return Case(torch.nn.Sequential(*layers), (torch.empty(rows, 64),), torch.sum)


@pytest.mark.parametrize("traced_at", [16, 4096, 100_000])
def test_scratch_that_grows_unevenly_is_followed_to_other_batches(traced_at):
    """A bias's gradient is a sum, whose scratch begins at some size and then levels off."""
    graph = mv.trace(*biased(traced_at)[:2], device="cuda")
    for rows in (64, 3000, 20_000, 150_000):
        predicted = mv.simulate(graph.at(batch=rows)).peak_bytes
        assert predicted == pytest.approx(biased(rows).on("cuda").peak(), rel=0.05), rows


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_where_pytorch_cannot_be_asked_the_rule_chooses_its_attention_kernel(dtype):
    allowed = dict.fromkeys(ATTENTION_KERNELS, True)
    rule = partial(kernel_by_rule, torch.cuda.get_device_capability(), allowed, True)
    given = torch.ones(2, 1, 24, 24, dtype=torch.bool, device="cuda")
    masks = (None, False), (None, True), (given, False)
    for width, groups, (mask, causal), dropout in product((20, 64, 128), (4, 2), masks, (0, 0.1)):
        query = torch.zeros(2, 4, 24, width, dtype=dtype, device="cuda", requires_grad=True)
        args = query, query[:, :groups], query[:, :groups], mask, dropout, causal
        chosen = ATTENTION_KERNELS[torch._fused_sdp_choice(*args, enable_gqa=groups < 4)]
        assert rule(*args, enable_gqa=groups < 4) == chosen, (width, groups, causal, dropout)


@pytest.fixture
def room():
    """PyTorch runs out beyond so many more bytes."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    allowed = 1024 * MIB + torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    yield 1024 * MIB
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_batch_that_fit_finds_runs_and_a_larger_one_runs_out(room):
    case = residual(16, 32)
    graph = mv.trace(*case[:2], loss=case.loss, device="cuda")
    found = mv.fit(graph, room, effort="quick", progress=False)
    assert found.planned_batch > 1.5 * found.batch > 0
    for batch, plan in ((found.batch, mv.Plan()), (found.planned_batch, found.plan)):
        prepare = partial(mv.apply, plan=plan)
        assert peaks_on_the_card(residual(batch, 32), torch.optim.SGD, prepare)[1] <= room
        with pytest.raises(torch.OutOfMemoryError):
            peaks_on_the_card(residual(batch * 6 // 5, 32), torch.optim.SGD, prepare)


@pytest.mark.any_card
def test_measure_confirms_the_saving_of_a_model_that_is_on_the_card():
    case = residual(64, 64).on("cuda")
    workload = mv.Workload(case.module, case.inputs, loss=case.loss, optimizer="adam")
    plan = mv.search_plan(mv.trace(workload), effort="quick", progress=False)
    result = mv.measure(workload, plan, steps=1, progress=False)
    assert (result.status, result.origin) == ("ok", "rehearsed" if standin.log() else "measured")
    assert result.measured_bytes < result.plain.measured_bytes / 2
    for run in result.runs.values():
        seen, predicted = run.timeline, run.predicted_timeline
        assert predicted.allocated_bytes == pytest.approx(seen.allocated_bytes, rel=0.01)
        assert predicted.reserved_bytes == pytest.approx(seen.reserved_bytes, rel=0.05)
