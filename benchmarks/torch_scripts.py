"""What a rehearsal of a script costs, and what watching adds to a real step."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import memviz as mv
from benchmarks.common import heading, interleaved, row
from memviz.frameworks import standin
from memviz.support.cards import card_named

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""Otherwise page faults add up to a tenth to a step, at random."""
LANGUAGE_MODEL = """
import sys
import torch
from transformers import LlamaConfig, LlamaForCausalLM

sizes = dict(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, use_cache=False)
torch.set_default_dtype(torch.bfloat16)
with torch.device(sys.argv[1]):
    model = LlamaForCausalLM(LlamaConfig(**sizes))
if sys.argv[1] != "meta":
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
    while True:
        tokens = torch.randint(128256, (1, 1024)).cuda()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
TIMED = """
import os
import sys
import time
from pathlib import Path

import torch
import torchvision

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
model, images = torchvision.models.resnet50().to(device), torch.randn(8, 3, 224, 224).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(8):
    Path(sys.argv[1], f"{step}-{os.getpid()}").touch()
    while len(list(Path(sys.argv[1]).glob(f"{step}-*"))) < 3:
        time.sleep(0.01)
    start = time.process_time()
    model(images).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("took", time.process_time() - start)
"""
"""Three of these share one core and start each step together, so all meet the same noise."""


def rehearsal(script: Path) -> None:
    script.write_text(LANGUAGE_MODEL)
    building, rehearsing = interleaved(
        [
            lambda: subprocess.run([sys.executable, script, "meta"], check=True),
            lambda: mv.run(script, ["cpu"], gpu="H100").graph,
        ],
        rounds=2,
    )
    heading("Llama 3 8B's script", "Seconds", "Against twice the first, plus ten seconds")
    row("Importing, and building on the meta device", f"{building:.1f}", "")
    row("Rehearsed, with its graph", f"{rehearsing:.1f}", f"{rehearsing / (2 * building + 10):.2f}")


def step_seconds(script: Path, meeting: str, is_watched: bool) -> list[float]:
    with tempfile.TemporaryFile("w+") as output:
        if is_watched:
            mv.run(script, [meeting], steps=None, graphs=False, output=output)
        else:
            subprocess.run([sys.executable, script, meeting], stdout=output, check=True)
        output.seek(0)
        return list(map(float, re.findall(r"took (\S+)", output.read())))


def watching(script: Path, place: str, settings: dict[str, str]) -> None:
    script.write_text(TIMED)
    with (
        patch.dict(os.environ, settings),
        tempfile.TemporaryDirectory() as meeting,
        ThreadPoolExecutor(2) as pool,
    ):
        unwatched = [pool.submit(step_seconds, script, meeting, False) for _ in range(2)]
        runs = [step_seconds(script, meeting, True), *(each.result() for each in unwatched)]
    for name, steps in {"steps 2 and 3": slice(1, 3), "later steps": slice(3, None)}.items():
        watched, *both = (statistics.mean(run[steps]) for run in runs)
        alone = statistics.mean(both)
        times = f"{1000 * alone:.0f}", f"{1000 * (watched - alone):+.0f}"
        row(f"{place}, {name}", *times, f"{watched / alone:.3f}", f"{max(both) / min(both):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rehearsal(Path(folder, "train.py"))
        heading("resnet50 at batch 8", "Alone, ms", "Watching, ms", "Ratio", "Two alone")
        watching(Path(folder, "train.py"), "On the CPU", KEEP_FREED_MEMORY)
        on_stand_in = standin.environment(card_named("A100-80GB"))
        watching(Path(folder, "train.py"), "The host's part on the stand-in", on_stand_in)
