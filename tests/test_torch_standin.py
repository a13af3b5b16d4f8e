"""The stand-in for CUDA, each time in a child process, as memviz runs it."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_networks import NETWORKS

import memviz as mv
from memviz.frameworks import standin, worker
from memviz.frameworks.standin import build
from memviz.frameworks.torch import rehearsal
from memviz.support import devices
from memviz.support.cards import card_named

MIB = 1 << 20


def on_stand_in(job, gpu="H100", shared=True, **settings):
    environment = rehearsal.environment(card_named(gpu)) | settings
    [result] = worker.stream(lambda: [job()], environment, 300, shared=shared)
    return result


def weights(*shape, **options):
    return torch.randn(shape, device="cuda", requires_grad=True, **options)


def described():
    about, [seen] = torch.cuda.get_device_properties(), devices.cards()
    return about.total_memory, about.multi_processor_count, seen.capability, seen.name


def test_it_is_the_card_of_the_table_and_says_that_it_is_no_gpu():
    assert on_stand_in(described) == (81008 * MIB, 132, (9, 0), "H100 (stand-in, not a GPU)")
    assert standin.log() is None and "standin" not in os.environ.get("LD_PRELOAD", "")


def of_small_tensors(device):
    rehearsal.begin()
    ids = torch.arange(12, device=device).view(3, 4)
    mask = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]]).to(device)
    hidden = torch.randn(3, 4, device=device, requires_grad=True)
    pieces = ids.new_empty(4)
    pieces[:2], pieces[2:] = 1, ids[1, :2]
    pieces += 1
    found = [
        (mask.cumsum(-1) - 1).masked_fill_(mask == 0, 1),
        *(mask.nonzero(), torch.nonzero(mask, out=ids.new_empty(0)), ids[mask.bool()]),
        *torch.unique(mask, return_counts=True),
        *(pieces, pieces.bincount(), functional.one_hot(pieces), ids[0].repeat_interleave(ids[0])),
        *(torch.ones_like(hidden).sum(), (ids + 1.5).log().long().t(), ids.flip(0).roll(1).tril()),
        torch.cat([ids, mask]).sort(dim=0, stable=True).indices,
    ]
    branches = bool(mask.all()), torch.equal(ids, ids.clone()), hidden[mask.bool()].shape
    return [each.tolist() for each in found], branches


def unknown_reads():
    return list(rehearsal.begin().unknown_reads)


def test_small_tensors_have_the_values_that_the_cpu_gives_them():
    before = on_stand_in(unknown_reads)
    assert on_stand_in(partial(of_small_tensors, "cuda")) == of_small_tensors("cpu")
    assert on_stand_in(unknown_reads) == before


def draws():
    rehearsal.begin()
    state, found = torch.get_rng_state(), []
    for seed in (1, 2, 1):
        torch.cuda.manual_seed(seed)
        found.append(torch.randperm(20, device="cuda").tolist())
    return found, torch.equal(state, torch.get_rng_state())


def test_draws_follow_the_cards_generator_alone():
    (first, other, again), is_host_untouched = on_stand_in(draws)
    assert first == again != other and sorted(first) == list(range(20)) and is_host_untouched


READS = """
x = weights(64, 4)
x.sum().item()
x[x[:, 0] > 0]
torch.zeros(1 << 24, dtype=torch.bool, device="cuda").any().item()
known = torch.ones(4, device="cuda"); known.sum().item()
known += x.sin().detach()[0]; known.tolist()
filled = torch.zeros(4, dtype=torch.int64, device="cuda"); launch(); filled.sum().item()
"""


def reading_lines():
    import ctypes

    values, launch = rehearsal.begin(), ctypes.CDLL("libcuda.so.1").cuLaunchKernel
    exec(compile(READS, "reads.py", "exec"), globals() | {"launch": launch})
    return [line for line in values.unknown_reads if line.startswith("reads.py")]


def test_a_read_of_any_other_value_is_noticed_with_its_line():
    assert on_stand_in(reading_lines) == [f"reads.py:{line}" for line in (3, 4, 5, 7, 8)]


def requests(has_values):
    if has_values:
        rehearsal.begin()
    torch.cuda.memory._record_memory_history(context=None)
    for name in ("tied", "unet"):
        NETWORKS[name](1).on("cuda").step()
    [events] = torch.cuda.memory._snapshot()["device_traces"]
    return [(each["action"], each["addr"], each["size"]) for each in events]


def test_computing_values_changes_no_allocation():
    with_values, without = (
        on_stand_in(partial(requests, each), shared=False) for each in (True, False)
    )
    assert with_values == without and len(without) > 1000


def attends():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(*[weights(2, 4, 256, 64).half()] * 3)


def recurs(kind, **options):
    layer = kind(16, 32, 2, bidirectional=True, dropout=0.1, **options).cuda()
    flat = {each.untyped_storage().nbytes() for each in layer.parameters()}
    assert flat == {sum(each.nbytes for each in layer.parameters())}
    return layer(weights(5, 3, 16))[0]


CALLS = {
    "cuBLAS": (lambda: nn.Linear(64, 64).cuda()(weights(8, 64)) @ weights(64), ""),
    "convolution": (lambda: nn.Conv2d(8, 8, 3).cuda()(weights(2, 8, 9, 9)), "convolutions"),
    "attention": (attends, "attention"),
    "LSTM": (partial(recurs, nn.LSTM, proj_size=8), "RNNs"),
    "GRU": (partial(recurs, nn.GRU), "RNNs"),
    "cuFFT": (lambda: torch.fft.rfft(weights(64)).real, "workspace"),
    "NVRTC": (lambda: weights(8).lgamma(), ""),
    "Triton": (lambda: weights(2, 64, 1) @ weights(2, 1, 64), ""),
}


def assumed_for(name):
    rehearsal.begin()
    standin.log().assumed = 0
    CALLS[name][0]().sum().backward()
    return " ".join(standin.log().assumed_sizes())


@pytest.mark.parametrize("name", CALLS)
def test_ordinary_calls_run_and_each_assumed_size_is_named(name):
    assert on_stand_in(partial(assumed_for, name)).rpartition(" ")[2] == CALLS[name][1]


def decomposes():
    rehearsal.begin()
    torch.linalg.svd(weights(64, 64))


def test_an_unknown_call_is_an_error_that_names_it():
    with pytest.raises(mv.DeviceError, match="does not know cusolverDnCreate"):
        on_stand_in(decomposes)


def fills_the_card():
    held = []
    try:
        while True:
            held.append(torch.empty(100 * MIB, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        segments = torch.cuda.memory_snapshot()
    return len(held), {each["is_expandable"] for each in segments}


@pytest.mark.parametrize("expands", [False, True])
def test_the_card_runs_out_where_its_room_ends(expands):
    setting = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expands}"}
    assert on_stand_in(fills_the_card, "T4", False, **setting) == ((14912 - 141) // 100, {expands})


def test_it_builds_with_no_compiler_or_home_of_the_systems(tmp_path):
    (home := tmp_path / "a file").touch()
    bare = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(home), "ZIG_GLOBAL_CACHE_DIR": tmp_path}
    program = "import torch; print(torch.empty(1 << 20, device='cuda').device)"
    command = [sys.executable, "-m", standin.__name__, "T4", sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | bare, capture_output=True, text=True)
    assert done.stdout == "cuda:0\n", done.stderr


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (sys, "platform", "darwin", "Linux on x86-64"),
        (torch.version, "cuda", None, "built without CUDA"),
        (build, "find_spec", lambda _: None, "cuda.h is in none"),
    ],
)
def test_where_it_cannot_run_it_says_what_it_needs(monkeypatch, owner, name, value, message):
    build.built.cache_clear()
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(mv.DeviceError, match=message):
        rehearsal.environment(card_named("T4"))
