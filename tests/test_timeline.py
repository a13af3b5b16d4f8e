"""Timelines as plain data: saved, opened, and shown without the graph that they came from."""

from pathlib import Path

import numpy as np
import pytest

import memviz as mv
from memviz.core.timeline import Blocks, Buffers, Coded, Origin, Steps, Use
from memviz.views.frames import frame_of
from memviz.views.scene import Scene


@pytest.fixture(scope="module", params=["resnet-50", "tensorflow:resnet-50"])
def profile(request):
    graph = mv.zoo.graph(request.param)
    return mv.simulate(graph, mv.classics.sublinear(graph))


def test_a_saved_timeline_shows_all_that_its_profile_does(profile, tmp_path):
    profile.timeline.save(tmp_path / "timeline.json.gz")
    opened = mv.Timeline.load(tmp_path / "timeline.json.gz")
    assert opened == profile.timeline != mv.simulate(profile.graph).timeline
    assert (opened.allocated_bytes, opened.reserved_bytes, opened.origin.label) == (
        profile.live_bytes,
        profile.peak_bytes,
        profile.label,
    )
    assert opened.tensors().equals(profile.tensors())
    assert frame_of(Scene(opened)) == frame_of(Scene(profile.timeline))
    for view in ("stack", "pool"):
        ours, theirs = (
            mv.plot.save(mv.plot.timeline(each, view=view), tmp_path / "figure.svg").read_bytes()
            for each in (opened, profile)
        )
        assert ours == theirs


def test_the_sample_of_version_1_opens_whole():
    samples = Path(__file__).parent / "samples"
    profile = mv.simulate(mv.Graph.load(samples / "graph-2.json"), samples / "plan-2.json")
    assert mv.Timeline.load(samples / "timeline-1.json").tensors().equals(profile.tensors())


@pytest.fixture
def recorded():
    """From no graph: three phases, and two buffers side by side in one block."""

    def coded(values, *codes):
        return Coded(values, np.array(codes))

    steps = Steps(
        names=coded(["conv", "conv backward", "update"], 0, 0, 1, 2),
        phases=coded(["forward", "backward", "optimizer"], 0, 0, 1, 2),
        stages=coded(["all"], 0, 0, 0, 0),
        again=np.zeros(4, int),
    )
    buffers = Buffers(
        names=coded(["x", "dx", "scratch"], 0, 1, 2),
        types=coded([((256,), "float32"), ((1024,), "float32")], 0, 0, 1),
        nbytes=np.array([1024, 1024, 4096]),
        starts=np.array([0, 2, 3]),
        ends=np.array([3, 4, 4]),
        roles=np.array([Use.KEPT, Use.GRADIENT, Use.SHORT_LIVED]),
        reasons=coded(["needed until {}", "nothing reads it"], 0, 0, 1),
        last_readers=np.array([2, 3, -1]),
        overwritten=np.array([-1, -1, -1]),
        blocks=np.array([0, 0, 1]),
        offsets=np.array([0, 1024, 0]),
    )
    origin = Origin(recorded=True, device="cuda")
    return mv.Timeline(
        "by hand", origin, steps, buffers, Blocks.lasting(np.array([2048, 8192]), 4), 10240
    )


def test_a_timeline_from_anywhere_is_shown_as_what_it_is(recorded):
    assert recorded.curve.tolist() == [1024, 1024, 2048, 5120]
    assert recorded.at_peak()[["tensor", "needed_by"]].to_numpy().tolist() == [
        ["scratch", ""],
        ["dx", "update"],
    ]
    ax = mv.plot.timeline(recorded, view="pool")
    assert ax.get_ylabel() == "Recorded (CUDA) memory (KiB)"
    assert "optimizer" in [each.get_text() for each in ax.texts]
    assert [bar.vertices[0, 1] for bar in ax.collections[0].get_paths()] == [0, 1, 2]
    assert (
        "by hand: 5.00 KiB live" in mv.plot.curve(recorded).get_legend().get_texts()[0].get_text()
    )

    drawing = frame_of(Scene(recorded)).drawing
    assert [band["label"] for band in drawing["phases"]] == ["forward", "backward", "optimizer"]
    assert columns_of(drawing)["floors"].tolist() == [0, 1024, 2048]


def columns_of(drawing):
    fields = [(name, kind, (length,)) for name, kind, length in drawing["columns"]["layout"]]
    return np.frombuffer(drawing["columns"]["data"], fields)[0]


def test_a_large_timeline_moves_as_a_preview_with_its_peak_and_has_details_on_request():
    explorer = mv.explore("resnet-1000")
    explorer.sliders["stage3"].value = 9
    preview = columns_of(explorer.canvas.frame)
    assert np.bincount(preview["starts"], preview["bytes"]).tolist() == preview["curve"].tolist()
    assert preview["curve"].max() == explorer.profile.live_bytes
    explorer.canvas._handle_custom_msg({"kind": "details"}, [])
    exact = columns_of(explorer.canvas.frame)["bytes"]
    assert sorted(exact) == sorted(explorer.profile.tensors()["bytes"])


def test_a_new_plan_sends_the_canvas_no_names(resnet50):
    explorer, sent = mv.explore(resnet50), []
    explorer.canvas.observe(
        lambda change: sent.append(change["name"]), ["names", "steady", "frame"]
    )
    explorer.sliders["stage2"].value = 2
    assert sent == ["frame"]
    assert explorer.canvas.frame["peak"] == explorer.profile.peak_bytes
