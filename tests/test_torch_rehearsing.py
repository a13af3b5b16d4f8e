"""Confirming a saving for a card that is not there: from Python, the command and the explorer."""

import time
from itertools import groupby

import pytest
import torch
import transformers
from command import answer_here
from torch import nn
from torch_networks import NETWORKS, of_release

import memviz as mv
from memviz.frameworks import dispatch, framework
from memviz.frameworks.torch import rehearsal
from memviz.frameworks.torch.kernels import card_kernels
from memviz.frameworks.torch.trace import tracing
from memviz.support.devices import Device, NoCardError


@pytest.fixture(autouse=True)
def _no_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def convolutions():
    blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()) for _ in range(12))
    return nn.Sequential(*blocks), {"x": (32, 16, 64, 64)}


def assert_as_predicted(result):
    assert (result.status, result.origin) == ("ok", "rehearsed")
    for run in result.runs.values():
        seen, predicted = run.timeline, run.predicted_timeline
        assert predicted.allocated_bytes == pytest.approx(seen.allocated_bytes, rel=0.01)
        assert predicted.reserved_bytes == pytest.approx(seen.reserved_bytes, rel=0.05)
        phases = [seen.steps.phases.values[code] for code, _ in groupby(seen.steps.phases.codes)]
        assert phases[:3] == ["before", "forward", "backward"] and phases.count("forward") == 1


def test_the_button_rehearses_for_the_card_shown_and_nothing_is_called_measured(tmp_path):
    model, shapes = convolutions()
    plan = mv.search_plan(mv.trace(model, shapes, gpu="T4"), effort="quick", progress=False)
    explorer = mv.explore(model, shapes, plan=plan, gpu="T4", capacity="T4")
    explorer.measuring.button.click()
    while explorer.measuring.button.description == "Cancel":
        time.sleep(0.1)
    assert "rehearsed for the T4 (stand-in, not a GPU)" in explorer.measuring.result.value
    assert_as_predicted(result := explorer.measurement)
    on_screen = explorer.profile.iteration.allocated_bytes
    assert result.timeline.allocated_bytes == pytest.approx(on_screen, rel=0.01)
    assert result.measured_bytes < 0.7 * result.plain.measured_bytes
    assert (result.step_seconds, result.gradient_error, result.planned.process_bytes) == (None,) * 3
    assert "workspace for convolutions" in repr(result)

    result.save(tmp_path / "run.json")
    assert mv.Measurement.load(tmp_path / "run.json") == result
    legends = (draw(result).get_legend() for draw in (mv.plot.measurement, mv.plot.overlay))
    shown = [" ".join(text.get_text() for text in each.get_texts()) for each in legends]
    for text in (*shown, repr(result), repr(result.reconcile()), repr(result.timeline)):
        assert "rehearsed" in text and "measured" not in text and "recorded" not in text


def test_the_command_rehearses_a_model_that_it_builds_from_a_config(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    config = transformers.LlamaConfig(
        vocab_size=4000, num_hidden_layers=4, dtype="bfloat16", **sizes
    )
    config.save_pretrained(tmp_path)
    graph = mv.trace(tmp_path, gpu="4090", batch=8, length=1024)
    mv.search_plan(graph, effort="quick", progress=False).save(plan := tmp_path / "plan.json")
    words = ["measure", tmp_path, "--gpu", "4090", "--batch", "8", "--length", "1024"]
    words += ["--plan", plan, "--steps", "1", "--out", out := tmp_path / "run.json"]
    said = answer_here(*words)
    assert (said["origin"], "measured_bytes" in said) == ("rehearsed", False)
    assert said["rehearsed_bytes"] == pytest.approx(said["predicted_bytes"], rel=0.01)
    assert_as_predicted(result := mv.Measurement.load(out))
    assert result.planned.unknown_reads == ()
    assert result.measured_bytes < result.plain.measured_bytes / 2


def test_a_rehearsal_may_run_out_and_names_the_lines_that_read_values():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(32)))
    options = {"gpu": "T4", "optimizer": torch.optim.Adafactor}
    workload = mv.Workload(model, {"x": (1 << 18, 512)}, **options)
    plan = mv.search_plan(mv.trace(workload), effort="quick", progress=False)
    result = mv.measure(workload, plan, steps=1, progress=False)
    assert (result.plain.status, result.status) == ("out of memory", "ok")
    assert "read values that were never computed" in repr(result)
    assert all("_adafactor.py:" in line for line in result.planned.unknown_reads)


def test_what_a_rehearsal_cannot_give_is_refused():
    with pytest.raises(mv.DeviceError, match="no clock"):
        mv.calibrate(*convolutions(), gpu="T4")
    with pytest.raises(mv.DeviceError, match='name a card to rehearse for, as in gpu="T4"'):
        mv.measure(*convolutions(), device="cuda")


@pytest.mark.parametrize(
    ("present", "device", "chosen"),
    [
        ("Tesla T4", "auto", "Tesla T4"),
        ("NVIDIA L4", "auto", "T4 (stand-in, not a GPU)"),
        ("NVIDIA L4", "cuda", "NVIDIA L4"),
        (None, "cuda", "T4 (stand-in, not a GPU)"),
    ],
)
def test_a_real_card_is_used_where_it_is_there_and_asked_for(monkeypatch, present, device, chosen):
    def cards(*_):
        if present is None:
            raise NoCardError
        return [Device("cuda:0", present, 1 << 30)]

    monkeypatch.setattr(framework, "cards", cards)
    monkeypatch.setattr(framework, "card", lambda _: cards()[0])
    monkeypatch.setattr(pytorch := dispatch.named("torch"), "require_support", lambda _: None)
    assert pytorch.choose_device(device, "T4")[0].name == chosen


def test_where_nothing_can_be_rehearsed_scratch_is_estimated_high_and_said_to_be(monkeypatch):
    def refuse(_):
        raise mv.DeviceError("A rehearsal needs Linux on x86-64.")

    def planned_peak():
        graph = mv.trace(*case[:2], loss=case.loss, gpu="A100-80GB")
        return mv.simulate(graph, graph.plan_for(graph.select("*"))).peak_bytes

    case = NETWORKS["encoder"](16)
    rehearsed = planned_peak()
    monkeypatch.setattr(rehearsal, "environment", refuse)
    card_kernels.kernels_of.cache_clear()
    try:
        with pytest.warns(mv.PredictionWarning, match="only estimated.*needs Linux"):
            assert 0.98 * rehearsed < planned_peak() < 1.3 * rehearsed
    finally:
        card_kernels.kernels_of.cache_clear()


def test_a_graph_records_its_pytorch_and_says_when_that_is_not_one_that_is_checked(monkeypatch):
    graph = mv.trace(nn.Linear(8, 8), {"x": (4, 8)}, gpu="T4")
    assert graph.setup.version == torch.__version__
    assert mv.simulate(of_release(graph, "2.14.0")).label == "predicted (CUDA)"
    later = mv.simulate(of_release(graph, "2.99.1+cu140"))
    assert (
        later.label == later.iteration.origin.label == "predicted (CUDA, PyTorch 2.99 unconfirmed)"
    )
    monkeypatch.setattr(tracing, "CHECKED", ())
    with pytest.warns(mv.MismatchWarning, match=r"checked against PyTorch 2\.11 and 2\.14"):
        mv.trace(nn.Linear(8, 8), {"x": (4, 8)}, gpu="T4")


def test_confirm_sets_the_rehearsal_beside_the_prediction_and_says_what_is_missing():
    blocks = (torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()) for _ in range(8))
    table = mv.confirm(torch.nn.Sequential(*blocks), (torch.ones(8192, 512),))
    predicted, rehearsed = (table[f"{each}_bytes"].tolist() for each in ("predicted", "rehearsed"))
    assert predicted == pytest.approx(rehearsed, rel=0.01)
    assert rehearsed[1] < 0.8 * rehearsed[0]
    assert ("measured_bytes" in table) != ("Not measured" in table.assumed)
    assert "optimizer's step" not in table.assumed
    small = mv.confirm(torch.nn.Linear(2048, 2048), (torch.ones(2, 2048),))
    assert "optimizer's step" in small.assumed and small["rehearsed_bytes"].nunique() == 2
