"""A rehearsal's view of the files, held against the file system itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

from memviz.frameworks import standin
from memviz.support.cards import card_named

SCRIPT = Path(__file__).parent / "scripts" / "file_operations.py"
FOLDERS = 300


def made(root):
    for seed in range(FOLDERS):
        (folder := root / str(seed)).joinpath("d", "e").mkdir(parents=True)
        for name in ("a", "d/a", "d/e/a"):
            (folder / name).write_text(f"the real {name}")
        (folder / "link").symlink_to("d")
    (root / "old").write_text("old\n")
    return root


def state(root):
    paths = (Path(folder, n) for folder, *names in os.walk(root) for each in names for n in each)
    return {p: (p.lstat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


def outcomes(folder, settings):
    command = [sys.executable, SCRIPT, str(FOLDERS)]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | settings))


def test_file_operations_end_as_they_really_would_and_change_nothing(tmp_path):
    expected = outcomes(made(tmp_path / "real"), {})
    (scratch := tmp_path / "scratch").mkdir()
    settings = standin.environment(card_named("T4")) | standin.shadowed(scratch, [])
    before = state(folder := made(tmp_path / "shadowed"))
    found = outcomes(folder, settings)
    assert state(folder) == before
    for name in expected:
        assert found[name] == expected[name], name
    assert sum(each != "an error" for each in expected["1"]) > 5
