"""What a rehearsal of a script costs, and what watching adds to a real step."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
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
import time
import torch
import torchvision

device = "cuda" if torch.cuda.is_available() else "cpu"
model, images = torchvision.models.resnet50().to(device), torch.randn(16, 3, 224, 224).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    start = time.perf_counter()
    model(images).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("took", time.perf_counter() - start)
"""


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


def step_seconds(script: Path, *, is_watched: bool) -> list[float]:
    with tempfile.TemporaryFile("w+") as output:
        if is_watched:
            mv.run(script, steps=None, graphs=False, output=output)
        else:
            subprocess.run([sys.executable, script], stdout=output, check=True)
        output.seek(0)
        return list(map(float, re.findall(r"took (\S+)", output.read())))


def watching(script: Path, place: str, settings: dict[str, str]) -> None:
    script.write_text(TIMED)
    with patch.dict(os.environ, settings):
        runs = [step_seconds(script, is_watched=each) for each in (False, True) * 2]
    for name, steps in {"steps 2 and 3": slice(1, 3), "later steps": slice(4, None)}.items():
        alone, watched = (
            statistics.median(each for run in runs[first::2] for each in run[steps])
            for first in (0, 1)
        )
        added = f"{1000 * (watched - alone):+.0f}"
        row(f"{place}, {name}", f"{1000 * alone:.0f}", added, f"{watched / alone:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rehearsal(Path(folder, "train.py"))
        heading("resnet50 at batch 16", "Alone, ms", "Added by watching, ms", "Ratio")
        watching(Path(folder, "train.py"), "On the CPU", KEEP_FREED_MEMORY)
        on_stand_in = standin.environment(card_named("A100-80GB"))
        watching(Path(folder, "train.py"), "The host's part on the stand-in", on_stand_in)
