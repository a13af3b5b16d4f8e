"""An explorer as one HTML file, with every frame that its controls can ask for."""

import base64
import gzip
from html import escape
from typing import Any

import msgspec
import numpy as np

from memviz.planning.search import STRATEGY
from memviz.support.progress import Progress, progress_bar
from memviz.support.table import Table
from memviz.views.explorer import panels
from memviz.views.explorer.canvas import SCRIPT, asset
from memviz.views.explorer.exploration import SLIDERS, STRATEGIES, Exploration, Inspection
from memviz.views.tables import layers

SAVED = "as saved"
_MOST_POINTS = 40
_MOST_ROWS = 5000
_OFFLINE = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"


def page_of(shown: Exploration | Inspection, progress: Progress) -> str:
    if isinstance(shown, Inspection):
        title, table = "What holds the peak", shown.subject.holders()
        content: dict[str, Any] = {"strategies": {SAVED: _packed(shown)}, "points": []}
    else:
        title, table = "Layers", Table(layers(shown.profile).drop(columns=["kept", "needed_by"]))
        content = _plans(shown, progress)
    title += f": the first {_MOST_ROWS:,} of {len(table):,}" * (len(table) > _MOST_ROWS)
    data = msgspec.json.encode(content | {"look": shown.look._asdict()}).decode()
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_OFFLINE}">
<title>{escape(shown.name)}: memory</title>
<style>{asset("explorer.css", "page.css")}</style>
<body><main class="memviz">
<h1>{escape(shown.name)}</h1>
{panels.summary(shown.summary) if isinstance(shown, Inspection) else ""}
<div id="timeline"></div>
<form id="controls" hidden>
<label>budget <input type="range" name="budget" min="0"></label><output name="caption"></output>
<label>strategy <select name="strategy"></select></label>
</form>
<h2>{title}</h2>
{Table(table.head(_MOST_ROWS)).worded_html()}
</main>
<script type="application/json" id="content">{data}</script>
<script type="module">{SCRIPT}{asset("page.js")}</script>
</html>
"""


def _plans(shown: Exploration, progress: Progress) -> dict[str, Any]:
    count = len(shown.frontier)
    rows = np.unique(np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int))
    names = [name for name in STRATEGIES if name not in (SLIDERS, STRATEGY)]
    visitor = shown.detached()
    strategies, points = {SAVED: _packed(shown)}, []
    with progress_bar("Drawing", len(names) + len(rows), "plan", show=progress) as bar:
        for name in names:
            visitor.set_strategy(name)
            strategies[name] = _packed(visitor)
            bar.update()
        for row in rows.tolist():
            visitor.set_point(row)
            peak = visitor.profile.peak_bytes
            points.append({"row": row, "peak": peak, "frame": _packed(visitor)})
            bar.update()
    return {"strategies": strategies, "points": points}


def _packed(shown: Exploration | Inspection) -> str:
    """Letters and digits, so that no name in it can be taken for markup."""
    content: dict[str, Any] = panels.frame_with_text(shown, editable=False)._asdict()
    if isinstance(shown, Exploration):
        content["kept"] = layers(shown.profile)["kept_bytes"].head(_MOST_ROWS).tolist()
    return base64.b64encode(gzip.compress(msgspec.json.encode(content), 6, mtime=0)).decode()
