"""Reading PyTorch's memory snapshots."""

import gzip
import os
import pickle
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from snapshots import Run, dumped, forward, training
from test_caching_allocator import MIB, REQUESTS
from test_saved_files import DAMAGE, places

import memviz as mv
from memviz.core.timeline import Use
from memviz.frameworks import snapshot_parts as reader
from memviz.views.frames import frame_of
from memviz.views.scene import scene_of


@pytest.fixture
def recorded(tmp_path):
    return mv.read_snapshot(dumped(training().snapshot(), tmp_path / "run.pickle"))


def test_the_peak_is_explained_by_lines_and_roles(recorded):
    assert (recorded.name, recorded.origin.label) == ("run", "recorded (CUDA)")
    assert recorded.holders().iloc[:, :4].to_numpy().tolist() == [
        ["net.py:7 forward: add", "kept", 3, 96 * MIB],
        ["adam.py:180 _init_group", "optimizer state", 1, 16 * MIB],
        ["MmBackward0", "gradient", 1, 16 * MIB],
        ["a.py:1 main", "weight", 1, 8 * MIB],
        ["MmBackward0", "weight gradient", 1, 8 * MIB],
    ]
    phases = [band["label"] for band in frame_of(scene_of(recorded)).drawing["phases"]]
    assert phases == ["before", "loading", *["forward", "backward", "optimizer"] * 2]


def test_it_is_shown_and_saved_like_any_timeline(recorded, tmp_path):
    recorded.save(tmp_path / "run.json")
    assert mv.Timeline.load(tmp_path / "run.json") == recorded
    assert mv.explore(recorded).canvas.frame["peak"] == recorded.reserved_bytes
    assert mv.plot.timeline(recorded, view="pool").get_ylabel().startswith("Recorded (CUDA)")
    ax = mv.plot.overlay(recorded, mv.simulate(mv.zoo.graph("resnet-50")))
    assert "measured (CUDA): 144.0 MiB" in [each.get_text() for each in ax.get_legend().texts]


@given(REQUESTS, st.randoms())
def test_a_recording_that_begins_anywhere_gives_the_levels_of_its_run(tmp_path_factory, work, dice):
    run = Run(room=3000 * MIB)
    run.allocate(1)
    for nbytes, frees, _ in work:
        run.free(*dice.sample(list(run.live), min(frees, len(run.live))))
        run.allocate(nbytes, forward(1))
    first = dice.randrange(len(run.levels))
    path = dumped(run.snapshot(run.levels[first][0]), tmp_path_factory.getbasetemp() / "cut")
    _, allocated, reserved = zip(*run.levels[first:], strict=True)
    timeline = mv.read_snapshot(path)
    assert (timeline.curve.tolist(), timeline.reserved_bytes) == (list(allocated), max(reserved))


def test_a_run_out_of_memory_shows_its_released_cache_and_its_last_request(tmp_path):
    run = Run(room=100 * MIB)
    for mib in (60, 80):
        run.free(run.allocate(mib * MIB, forward(1)))
    run.events.append({"action": "oom", "size": 1 << 30, "device_free": 0})
    timeline = mv.read_snapshot(dumped(run.snapshot(), tmp_path / "oom"))
    assert (timeline.reserved_bytes, timeline.blocks.ends.tolist()) == (80 * MIB, [2, 4])
    assert timeline.steps.name(3) == "out of memory for 1.00 GiB"


def ran_out(run, mib=96, line=9):
    oom = {"action": "oom", "size": mib * MIB, "device_free": 3 * MIB, "frames": forward(line)}
    run.events.append(oom)
    return run


def test_every_view_begins_with_the_failure_and_the_verdict(tmp_path):
    run = training()
    run.allocate(140 * MIB, forward(7))
    path = dumped(ran_out(run).snapshot(), tmp_path / "oom")
    mv.read_snapshot(path, capacity="200MiB").save(tmp_path / "oom.json")
    timeline = mv.Timeline.load(tmp_path / "oom.json")
    failure, verdict = timeline.findings()
    assert failure.startswith("Out of memory in forward at net.py:9 forward: add: it asked for 96")
    assert "260.0 MiB at once, which is 60.00 MiB too much" in verdict
    assert timeline.holder_groups()[0][1:] == (Use.KEPT, 1, 140 * MIB)
    assert repr(timeline).startswith(f"{failure}\n{verdict}\n")
    for subject, capacity in ((timeline, None), (mv.read_snapshot(path), "200MiB")):
        ax = mv.plot.timeline(subject, capacity=capacity)
        assert ax.get_title("left") == f"{failure}\n{verdict}"
        frame = mv.explore(subject, capacity=capacity).canvas.frame
        assert re.findall(">([^<]+)<", frame["above"])[:2] == [failure, verdict]
        assert (frame["room"], frame["fits"]) == (200 * MIB, False)
    assert mv.explore(timeline, capacity="A100-80GB").canvas.frame["fits"] is None


def test_of_many_failures_the_last_is_told_and_survival_is_no_fit(tmp_path):
    run = training()
    for line in range(150):
        ran_out(run, 9000, line).allocate(1)
    timeline = mv.read_snapshot(dumped(run.snapshot(), tmp_path / "oom"), capacity="1GiB")
    assert re.match(r".*net.py:149 .* last of 150 .* went on", repr(timeline))
    assert (len(timeline.failures), timeline.verdict.fits) == (100, None)
    with pytest.raises(mv.FileError, match=r"no memory in use.* asked for 96"):
        mv.read_snapshot(dumped(ran_out(Run()).snapshot(), tmp_path / "first"))


@pytest.mark.parametrize("has_events", [False, True])
def test_pytorch_2_0_has_its_stacks_in_the_history_of_blocks(has_events, tmp_path):
    """By default its events have none. A free block remembers the tensors that it has held."""
    run = Run()
    run.allocate(8 * MIB), run.allocate(4 * MIB)
    snapshot = run.snapshot(0 if has_events else 99)
    for line, block in enumerate(snapshot["segments"][0]["blocks"]):
        block.pop("frames", None)
        block["history"] = [{"addr": 0, "real_size": 1, "frames": forward(n)} for n in (line, 99)]
    timeline = mv.read_snapshot(dumped(snapshot, tmp_path / "old"), capacity="1GiB")
    assert list(timeline.holders()["tensor"]) == [f"net.py:{n} forward: add" for n in (1, 3)]
    assert timeline.verdict.fits is (has_events or None)


def test_a_tensor_may_span_the_pages_of_an_expandable_segment(tmp_path):
    actions = [("segment_map", 0, 20), ("alloc", 0, 15), ("segment_map", 20, 20), ("alloc", 15, 24)]
    events = [{"action": a, "addr": at * MIB, "size": mib * MIB} for a, at, mib in actions]
    blocks = [{"size": mib * MIB, "state": "active_allocated"} for mib in (15, 24)]
    segment = {"address": 0, "total_size": 40 * MIB, "is_expandable": True, "blocks": blocks}
    snapshot = {"segments": [segment | {"device": 1}], "device_traces": [[], events]}
    timeline = mv.read_snapshot(path := dumped(snapshot, tmp_path / "pages"))
    assert (timeline.allocated_bytes, timeline.reserved_bytes) == (39 * MIB, 40 * MIB)
    with pytest.raises(mv.FileError, match="no memory for cuda:0, only for cuda:1"):
        mv.read_snapshot(path, "cuda:0")


def test_a_zipped_state_without_events_opens(tmp_path):
    (path := tmp_path / "now.pickle.gz").write_bytes(
        gzip.compress(pickle.dumps(training().snapshot()["segments"]))
    )
    assert mv.read_snapshot(path).curve.tolist() == [24 * MIB]


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(mv.FileError, match=r"would run '\w+.mkdir'"):
        mv.read_snapshot(dumped({"segments": [Trap()]}, tmp_path / "trap"))
    assert not (tmp_path / "ran").exists()


def test_the_limits_are_stated(tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(mv.FileError, match=r"limit of 1\.00 GiB"):
        mv.read_snapshot(tmp_path / "huge")
    monkeypatch.setattr(reader, "MOST_EVENTS", 10)
    with pytest.raises(mv.FileError, match="limit of 10 events"):
        mv.read_snapshot(dumped(training().snapshot(), tmp_path / "long"))


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), DAMAGE, st.booleans())
def test_damage_gives_a_clean_error_or_a_usable_result(tmp_path_factory, dice, value, is_cut):
    snapshot = pickle.loads(pickle.dumps(ran_out(training()).snapshot(since=3)))
    parent, key = dice.choice(list(places(snapshot)))
    parent[key] = value
    content, path = pickle.dumps(snapshot), tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[: dice.randrange(len(content))] if is_cut else content)
    try:
        timeline = mv.read_snapshot(path, capacity="150MiB")
    except mv.FileError as error:
        assert str(error).endswith(".")
    else:
        assert timeline.holders()["bytes"].sum() == timeline.allocated_bytes
        assert frame_of(scene_of(timeline)).drawing["peak"] == timeline.reserved_bytes


OPENS_EACH = """
import resource, signal, sys
from memviz import FileError, read_snapshot
signal.alarm(60)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for path in sys.argv[1:]:
    try:
        print(read_snapshot(path).name)
    except FileError:
        print("refused")
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before + 200_000
"""


def test_what_would_crash_the_unpickler_is_refused(tmp_path):
    far_memo, doubling = b"r\0\0\0\x02", []
    for _ in range(60):
        doubling = [doubling, doubling]
    refused = [
        b"})" + b"\x85" * 10**6 + b"Ns",  # a key that overflows the stack as it is hashed
        b"})" + b"2\x86" * 60 + b"Ns",  # one that is never done
        b"N" + far_memo,
        b"\x95" + (3).to_bytes(8, "little") + b"Jabcd\x8c\x09NNNN" + far_memo,  # a cut frame
        b"\x96" + (1 << 50).to_bytes(8, "little"),
        b"\x8f" * 2_000_000,
        b"}" * 33_000_000,
    ]
    odd = training().snapshot() | {"allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": doubling}}
    contents = [*(b"\x80\x04" + each + b"." for each in refused), pickle.dumps(odd)]
    paths = [tmp_path / str(number) for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    child = subprocess.run(
        [sys.executable, "-c", OPENS_EACH, *paths], capture_output=True, text=True
    )
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.split() == ["refused"] * len(refused) + [paths[-1].name]


@pytest.mark.parametrize("protocol", range(2, 6))
def test_every_protocol_opens(protocol, recorded, tmp_path):
    """With enough pairs for a frame to end within one."""
    pools = [(n, n << 40) for n in range(30_000)]
    more = {"pools": pools, "text": "é" * 70_000, "others": [None, True, 0.5, -1]}
    (path := tmp_path / "run").write_bytes(pickle.dumps(more | training().snapshot(), protocol))
    assert mv.read_snapshot(path) == recorded


def test_the_example_of_the_zoo_says_that_it_is_a_cpus():
    assert mv.zoo.recording().origin.label == "recorded (CPU)"


def test_a_request_beyond_any_card_is_a_failure_and_no_damage(tmp_path):
    snapshot = ran_out(training(), 40 << 20).snapshot()
    timeline = mv.read_snapshot(path := dumped(snapshot, tmp_path / "oom"), capacity="T4")
    assert (timeline.failures[0].asked_bytes, timeline.verdict.fits) == (40 << 40, False)
    snapshot["device_traces"][0][-1]["action"] = "alloc"
    with pytest.raises(mv.FileError, match="larger than any card"):
        mv.read_snapshot(dumped(snapshot, path))


def test_the_card_that_ran_out_goes_before_the_busiest(tmp_path):
    snapshot, run = training().snapshot(), Run()
    run.allocate(8 * MIB)
    other = ran_out(run).snapshot()
    snapshot["segments"] += [each | {"device": 1} for each in other["segments"]]
    snapshot["device_traces"] += other["device_traces"]
    path = dumped(snapshot, tmp_path / "two")
    assert [len(mv.read_snapshot(path, each).failures) for each in (None, 0)] == [1, 0]


def test_pytorch_2_0_by_default_has_one_event_and_no_stack_in_backward(tmp_path):
    made = [{"history": [{"frames": stack}]} for stack in (forward(3), [])]
    blocks = [
        {"size": mib * MIB, "state": "active_allocated"} | history
        for mib, history in zip((10, 6, 4), [*made, {}], strict=True)
    ]
    segment = {"address": 0, "total_size": 20 * MIB, "blocks": blocks}
    oom = {"action": "oom", "device_free": 0, "size": 64 * MIB, "stream": 0}
    path = dumped({"segments": [segment], "device_traces": [[oom]]}, tmp_path / "old")
    timeline = mv.read_snapshot(path)
    assert repr(timeline).startswith("Out of memory: it asked for 64.00 MiB, with 20.00 MiB in")
    names = ["net.py:3 forward: add", "backward", "made before the recording"]
    assert list(timeline.holders()["tensor"]) == names
