"""Graphs, plans and measurements on disk."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memviz as mv
from memviz.support.files import replacing
from memviz.views.frames import frame_of
from memviz.views.scene import Scene

SAMPLES = Path(__file__).parent / "samples"


def leaves(document, path=()):
    if not isinstance(document, dict | list):
        return {path: document}
    parts = document.items() if isinstance(document, dict) else enumerate(document)
    return {at: leaf for key, part in parts for at, leaf in leaves(part, (*path, key)).items()}


def is_whole_in(sample, again):
    """Parts of a graph have moved into its setup. Where nothing was said, there is a default."""
    moved = {at[1:]: leaf for at, leaf in leaves(again).items() if at[0] == "setup"}
    said = {at: leaf for at, leaf in leaves(sample).items() if leaf is not None}
    said.pop(("doubts_if", "another dtype"), None)  # a warning that is a refusal now
    return said.items() <= (leaves(again) | moved).items()


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_samples_of_each_version_open_whole(tmp_path, version):
    kinds = {"graph": mv.Graph, "plan": mv.Plan, "measurement": mv.Measurement}
    paths = {kind: path for kind in kinds if (path := SAMPLES / f"{kind}-{version}.json").exists()}
    opened = {kind: kinds[kind].load(path) for kind, path in paths.items()}
    result = opened["measurement"]
    graph = opened["graph"]
    graph = graph.at(batch=graph.batch, length=graph.length, sharding="none")  # not the plan's own
    profile = mv.simulate(graph, opened.get("plan", result.planned.plan).as_applied())
    assert profile.peak_bytes == result.predicted_bytes == result.measured_bytes
    assert result.status == "ok"
    assert result.planned.predicted_timeline == (profile.iteration if version > 2 else None)
    for (kind, path), loaded in zip(paths.items(), opened.values(), strict=True):
        loaded.save(copy := tmp_path / path.name)
        assert type(loaded).load(copy) == loaded
        again, sample = (json.loads(each.read_text()) for each in (copy, path))
        assert sample["version"] == version
        assert is_whole_in(sample[kind], again[kind])


def test_the_sample_of_a_run_opens_whole(tmp_path):
    run = mv.Run.load(path := SAMPLES / "run-1.json")
    assert (run.fits, run.gpu, run.timeline.origin.kind) == (False, "T4", "rehearsed")
    assert run.graph.setup.held and run.problem in repr(run)
    predicted = mv.simulate(mv.trace(path)).iteration.allocated_bytes
    assert predicted == pytest.approx(run.timeline.allocated_bytes, rel=0.001)
    assert mv.explore(path).run.timeline == run.timeline
    run.save(copy := tmp_path / "run.json")
    assert is_whole_in(*(json.loads(each.read_text())["run"] for each in (path, copy)))
    document = json.loads(path.read_text())
    document["run"]["timeline"]["buffers"]["ends"][0] = -1
    copy.write_text(json.dumps(document))
    with pytest.raises(mv.FileError, match="damaged run"):
        mv.Run.load(copy)


def test_the_samples_of_a_rehearsal_open_whole(tmp_path):
    """Graph and measurement are of version 5, and the timeline of 2."""
    files = {"graph-5": mv.Graph, "measurement-5": mv.Measurement, "timeline-2": mv.Timeline}
    graph, result, timeline = opened = [k.load(SAMPLES / f"{n}.json") for n, k in files.items()]
    assert (graph.setup.version, result.origin) == ("2.14.1+cu130", "rehearsed")
    assert timeline == result.timeline and timeline.origin.label == "rehearsed (CUDA)"
    iteration = mv.simulate(graph, result.planned.plan).iteration
    assert iteration.allocated_bytes == pytest.approx(timeline.allocated_bytes, rel=0.001)
    assert iteration.reserved_bytes == timeline.reserved_bytes
    for name, loaded in zip(files, opened, strict=True):
        loaded.save(copy := tmp_path / f"{name}.json")
        kind, texts = name.partition("-")[0], (copy, SAMPLES / copy.name)
        again, sample = (json.loads(each.read_text())[kind] for each in texts)
        assert is_whole_in(sample, again)


def test_the_samples_with_a_setup_open_whole(tmp_path):
    """The graph is of version 6, and the plan of 5."""
    files = {"graph-6": mv.Graph, "plan-5": mv.Plan}
    graph, plan = opened = [kind.load(SAMPLES / f"{name}.json") for name, kind in files.items()]
    assert (graph.batch, graph.setup.allocator_conf) == (8, "max_split_size_mb:64")
    planned = mv.simulate(graph, plan).graph
    assert (planned.batch, planned.setup) == (32, plan.setting.setup)
    for name, loaded in zip(files, opened, strict=True):
        loaded.save(copy := tmp_path / f"{name}.json")
        kind, texts = name.partition("-")[0], (copy, SAMPLES / copy.name)
        again, sample = (json.loads(each.read_text())[kind] for each in texts)
        assert is_whole_in(sample, again)


@pytest.mark.parametrize(("error", "status"), [(0.3, "differs"), (None, "not finite")])
def test_a_bad_measurement_of_version_1_gets_its_headline(error, status):
    result = replace(mv.Measurement.load(SAMPLES / "measurement-1.json"), gradient_error=error)
    assert result.status == status
    assert repr(result).startswith("The plan changes training")
    (ax := mv.plot.measurement(result)).figure.draw_without_rendering()
    assert not ax._left_title.get_window_extent().overlaps(ax.get_legend().get_window_extent())


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "plan.json").write_text('{"format": "memviz-plan", "version": 99}')
    with pytest.raises(mv.FileError, match="upgrade"):
        mv.Plan.load(tmp_path / "plan.json")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (target := tmp_path / "plan.json").write_text("old")
    with pytest.raises(mv.FileError, match="No space"), replacing(target) as draft:
        draft.write_text("ha")
        raise OSError(28, "No space left on device")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("plan.json", "old")]


def places(value):
    for key in (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    ):
        yield value, key
        yield from places(value[key])


DAMAGE = st.one_of(
    st.integers(-3, 40),
    st.sampled_from(
        [None, True, "", "x", [], {}, [0], 2**40, -(2**70), 1e308, 0.5, "input", "gradient"]
    ),
)


@pytest.mark.filterwarnings("ignore::memviz.DepartureWarning")  # a damaged key never runs
@pytest.mark.parametrize("kind", ["graph", "plan", "measurement", "timeline"])
@settings(max_examples=500)
@given(
    st.randoms(use_true_random=True),
    DAMAGE,
    st.sampled_from(["set", "set", "set", "delete", "cut"]),
)
def test_damage_gives_a_clean_error_or_a_usable_result(tmp_path_factory, kind, dice, value, how):
    content = json.loads(max(SAMPLES.glob(f"{kind}-?.json")).read_text())
    parent, key = dice.choice(list(places(content)))
    parent[key] = value
    if how == "delete":
        del parent[key]
    text = json.dumps(content)
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(text[: dice.randrange(len(text))] if how == "cut" else text)
    try:
        if kind == "measurement":
            result = mv.Measurement.load(path)
            assert result.model in repr(result) + repr(result.reconcile())
            return
        if kind == "timeline":
            timeline = mv.Timeline.load(path)
            assert timeline.at_peak()["bytes"].sum() == timeline.allocated_bytes
            assert frame_of(Scene(timeline)).drawing["steps"] == timeline.tensors()["end"].max()
            return
        graph = mv.Graph.load(path if kind == "graph" else SAMPLES / "graph-6.json")
        profile = mv.simulate(
            graph, path if kind == "plan" else mv.search_plan(graph, effort="quick")
        )
        assert profile.at_peak()["bytes"].sum() == profile.live_bytes <= profile.peak_bytes
        assert len(mv.layers(graph.at(batch=3))) == graph.topology.forward_count
        assert profile.iteration.at_peak()["bytes"].sum() >= profile.live_bytes
    except mv.MemvizError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("16GB", 16 * 10**9), ("16GiB", 16 << 30), ("2.5 gib", 5 << 29), ("512B", 512)],
)
def test_sizes_parse_each_with_its_own_meaning(text, nbytes):
    assert mv.parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "16 gigs", "0", float("nan"), True, "1e400"])
def test_other_sizes_are_refused(text):
    with pytest.raises(mv.UsageError, match="not a size"):
        mv.parse_size(text)


@pytest.mark.parametrize("name", ["plan.json", "plan.json.gz"])
def test_a_small_file_takes_little_memory_to_open_and_to_replace(tmp_path, name):
    mv.Plan().save(path := tmp_path / name)
    tracemalloc.start()
    try:
        mv.Plan.load(path).save(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
