"""The first explorer and the first plan after an install: cold, after `memviz lab`, and later."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.common import heading, row, timed

FIRSTS = {
    "The first explorer": "mv.explore('resnet-200')",
    "The first quick plan": "mv.search_plan(mv.zoo.graph('resnet-200'), effort='quick')",
}
AHEAD = "from memviz import lab; lab.compile_ahead()"


def seconds(code: str, cache: str) -> float:
    command = [sys.executable, "-c", f"import memviz as mv; {code}"]
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return timed(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))[
        1
    ]


heading("In a new process", "With no cache", "After `memviz lab`", "Later", "First to later")
for name, code in FIRSTS.items():
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as filled:
        cold, ahead = seconds(code, empty), seconds(AHEAD, filled)
        first, later = (
            seconds(code, filled),
            statistics.median(seconds(code, filled) for _ in "123"),
        )
    row(name, *(f"{each:.1f} s" for each in (cold, first, later)), f"{first / later:.2f}")
print(f"\n`memviz lab` compiled for {ahead:.0f} s.")
