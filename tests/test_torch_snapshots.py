"""Failures and verdicts of snapshots, against PyTorch's own allocator on the stand-in for CUDA."""

import random
import re
from functools import partial

import pytest
import torch
from snapshots import dumped

import memviz as mv
from memviz.frameworks import worker
from memviz.frameworks.torch import rehearsal
from memviz.support.cards import card_named

MIB = 1 << 20
ROOMS = range(3001 * MIB, 5000 * MIB, 100 * MIB)


def empty(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


def too_much(kept):
    kept += [empty(9000), empty(3), empty(6000)]


def holes(kept):
    [empty(2048) for _ in range(7)]
    kept += [empty(mib) for mib in (1048, 1000) * 7][::2]
    empty(3000)


def other_stream(kept):
    with torch.cuda.stream(torch.cuda.Stream()):
        empty(12000)
        kept.append(empty(100))
    empty(6000)


def other_size(kept):
    empty(torch.cuda.mem_get_info()[0] // (2 * MIB) * 2)
    kept += [empty(100), empty(0.5)]


def full(kept):
    while True:
        kept.append(empty(3))


def limited(kept):
    torch.cuda.set_per_process_memory_fraction(0.5)
    kept += [empty(5000), empty(4000)]


def pages(kept):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    kept += [empty(12) for _ in range(1200)][::2]
    empty(3000)


CAUSES = {
    too_much: "true shortage",
    holes: "fragmentation: the largest free piece in its pool was 1000.0 MiB. Try expandable_seg",
    other_stream: "pool was 0 B, and 11.62 GiB was in the pools of other",
    other_size: "pool was 0 B, and 14.33 GiB was in the pools of other",
    full: "fragmentation: the largest free piece in its pool was 2.00 MiB",
    limited: "The card had room",
    pages: "partly in use. Expandable segments are on already",
}


def churn(kept, room=None):
    if room:
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    dice, streams = random.Random(1), [torch.cuda.current_stream(), torch.cuda.Stream()]
    for _ in range(120):
        with torch.cuda.stream(streams[dice.random() < 0.2]):
            kept.append(empty(dice.uniform(0, 22) ** 2))
        if len(kept) > 12:
            del kept[dice.randrange(12)]


def recorded(work):
    """The snapshot, and PyTorch's error."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    try:
        work([])
    except torch.OutOfMemoryError as error:
        return torch.cuda.memory._snapshot(), str(error)
    return torch.cuda.memory._snapshot(), ""


def all_runs():
    yield recorded(churn)[0], [not recorded(partial(churn, room=each))[1] for each in ROOMS]
    yield {work.__name__: recorded(work) for work in CAUSES}


@pytest.fixture(scope="module")
def runs():
    return list(worker.stream(all_runs, rehearsal.environment(card_named("T4")), 300))


@pytest.mark.parametrize("work", CAUSES)
def test_a_failure_has_the_figures_of_pytorchs_error(work, runs, tmp_path):
    snapshot, error = runs[1][work.__name__]
    timeline = mv.read_snapshot(dumped(snapshot, tmp_path / "oom"), capacity="T4")
    [failure] = timeline.failures
    ours = {
        "free": failure.card_free_bytes,
        "allocated by": failure.allocated_bytes,
        "reserved by": failure.idle_bytes,
    }
    for what, nbytes in ours.items():
        figure, unit = re.search(rf"([\d.]+) (\w+) is {what}", error).groups()
        assert round(nbytes / 1024 ** "bKMG".index(unit[0]), 2) == float(figure)
    assert "test_torch_snapshots.py" in failure.where and CAUSES[work] in str(failure)
    assert timeline.verdict.fits is (None if work is limited else False)


def test_a_verdict_is_what_pytorch_does_in_that_room(runs, tmp_path):
    snapshot, served = runs[0]
    whole = mv.read_snapshot(path := dumped(snapshot, tmp_path / "churn"))
    assert [mv.read_snapshot(path, capacity=each).verdict.fits for each in ROOMS] == served
    between = [whole.allocated_bytes < each < whole.reserved_bytes for each in ROOMS]
    assert {fits for fits, is_so in zip(served, between, strict=True) if is_so} == {False, True}
    del snapshot["device_traces"][0][:20]  # the model cannot know how the first tensors came to lie
    dumped(snapshot, path)
    assert [mv.read_snapshot(path, capacity=r).verdict.fits is None for r in ROOMS] == between
