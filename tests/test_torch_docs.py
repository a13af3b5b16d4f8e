"""The manual's Python examples run, page by page, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from memviz.frameworks import standin
from memviz.frameworks.torch.named import hub
from memviz.planning import search
from memviz.support.cards import card_named

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)

SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "vocab_size": 256}
WHISPER = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1}
CONFIGS = {
    "whisper": {"architectures": ["WhisperForConditionalGeneration"], **WHISPER},
    "bert": {"architectures": ["BertForTokenClassification"], "intermediate_size": 64, **SMALL},
    "gpt2": {"n_layer": 1, "n_embd": 64, "n_head": 1},
    "llama": {"intermediate_size": 64, "dtype": "bfloat16", **SMALL},
}


def tiny_config(name):
    kind = next((each for each in CONFIGS if each in name), "llama")
    return {"model_type": kind} | CONFIGS[kind]


def run_page(page):
    """A block that begins with a file's name is that file. One for a GPU runs on the stand-in."""
    names = {}
    for code in EXAMPLE.findall(page.read_text()):
        if not (file := re.match(r"# (\w+\.py)(, on a GPU)?\n", code)):
            exec(compile(code, page.name, "exec"), names)
            continue
        Path(file[1]).write_text(code)
        if file[2]:
            settings = os.environ | standin.environment(card_named("T4"))
            subprocess.run([sys.executable, file[1]], env=settings, check=True)


@pytest.mark.parametrize(
    "page", [each for each in PAGES if EXAMPLE.search(each.read_text())], ids=lambda e: e.stem
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "config_of", tiny_config)
    monkeypatch.setitem(search.EFFORTS, "normal", search.EFFORTS["quick"])
    if page.stem == "frameworks":  # Paddle's example changes its mode for good
        program = f"import test_torch_docs as t; t.run_page(t.Path({str(page)!r}))"
        settings = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        subprocess.run([sys.executable, "-c", program], env=settings, check=True)
    else:
        run_page(page)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", EXAMPLE.sub("", page.read_text()), re.M)
    words = (re.sub(r"\]\(.*?\)", "", each).lower() for each in titles)
    return {re.sub(r"[^\w\- ]", "", each).replace(" ", "-") for each in words}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda each: each.stem)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
