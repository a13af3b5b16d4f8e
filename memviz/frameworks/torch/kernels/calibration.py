"""This CPU's rates, from a few of PyTorch's kernels. They are timed once for each machine."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import msgspec
import platformdirs
import torch
from torch.nn import functional

from memviz.core.fingerprint import digest
from memviz.core.rates import ARITHMETIC, Rates, Work
from memviz.frameworks import worker
from memviz.frameworks.trial import KEEPING_FREED
from memviz.support.devices import processor
from memviz.support.errors import MemvizError
from memviz.support.files import read_bytes, write_file

_ROUNDS, _TIMEOUT = 10, 120
_PAIRS = 100
"""Of small layers. Each runs two operators forward, and four backward."""
_MOST_STREAMS = 8
"""About so many threads use up a processor's bandwidth."""
_ALONE = {"OMP_NUM_THREADS": "1"} | KEEPING_FREED
"""The processor time of one thread that faults in no pages is the same on a busy machine."""


def rates_here() -> Rates | None:
    """For as many threads as PyTorch uses now. None if no child process can time them."""
    if (one := _of_one_thread()) is None:
        return None
    threads = torch.get_num_threads()
    factors = dict.fromkeys(Work, min(threads, _MOST_STREAMS)) | dict.fromkeys(ARITHMETIC, threads)
    factors[Work.DRAW] = 1
    return msgspec.structs.replace(
        one,
        per_second={work: factors[work] * rate for work, rate in one.per_second.items()},
        narrow={work: threads * rate for work, rate in one.narrow.items()},
    )


@cache
def _of_one_thread() -> Rates | None:
    """It is kept on disk, so that a search gives the same plan tomorrow."""
    name = processor().name.rpartition(",")[0]
    machine = name, torch.__version__, torch.backends.cpu.get_cpu_capability(), list(Work)
    path = platformdirs.user_cache_path("memviz") / "rates" / f"{digest(machine)}.json"
    with suppress(MemvizError, msgspec.DecodeError):
        return msgspec.json.decode(read_bytes(path), type=Rates)
    rates = None
    with suppress(MemvizError, OSError):
        [rates] = worker.stream(partial(_measured, name), _ALONE, _TIMEOUT)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, msgspec.json.encode(rates))
    return rates


def _measured(name: str) -> Iterator[Rates]:
    """The kernels take turns, so that whatever else slows the machine slows them alike."""
    gc.disable()
    torch.set_num_threads(1)
    trials, rates = _trials(), defaultdict[str, float](float)
    for _ in range(_ROUNDS):
        for work, (amount, run) in trials.items():
            start = time.process_time()
            run()
            rates[work] = max(rates[work], amount / max(time.process_time() - start, 1e-6))
    narrow = dict.fromkeys(ARITHMETIC, rates["narrow"])
    yield Rates(name, {work: rates[work] for work in Work}, narrow, 1 / rates["python"])


def _trials() -> dict[str, tuple[float, Callable[[], Any]]]:
    """How much work each is."""
    maps, images = torch.randn(8, 64, 96, 96), torch.randn(4, 128, 28, 28)
    rows, matrix, heads = maps.view(-1, 768), torch.randn(3072, 768), torch.randn(1, 4, 512, 64)
    filters, depthwise = torch.randn(128, 128, 3, 3), torch.randn(64, 1, 3, 3)
    moved, narrow, noise = 2 * maps.nbytes, matrix[:256].bfloat16(), images.clone()
    pairs = (each for _ in range(_PAIRS) for each in (torch.nn.Linear(8, 8), torch.nn.GELU()))
    small = torch.nn.Sequential(*pairs)
    return {
        Work.PRODUCT: (2 * 256 * matrix.numel(), lambda: functional.linear(rows[:256], matrix)),
        Work.CONVOLUTION: (
            2 * images.numel() * filters[0].numel(),
            lambda: functional.conv2d(images, filters, padding=1),
        ),
        Work.ATTENTION: (
            4 * heads.numel() * heads.shape[2],
            lambda: functional.scaled_dot_product_attention(heads, heads, heads),
        ),
        Work.COPY: (moved, lambda: maps * 2),
        Work.FUNCTION: (3 * moved, lambda: functional.gelu(rows).tanh().softmax(1)),
        Work.NORM: (moved, lambda: functional.layer_norm(rows, rows.shape[1:])),
        Work.BATCH_NORM: (moved, lambda: functional.batch_norm(maps, None, None, training=True)),
        Work.POOL: (1.75 * images.nbytes, lambda: functional.max_pool2d(images, 2)),
        Work.DRAW: (2 * noise.nbytes, lambda: noise.bernoulli_(0.9)),
        Work.LAYOUT: (moved, lambda: functional.conv2d(maps, depthwise, padding=1, groups=64)),
        "narrow": (2 * narrow.numel() * len(narrow), lambda: narrow @ narrow.T),
        "python": (6 * _PAIRS, lambda: small(torch.ones(2, 8)).sum().backward()),
    }
