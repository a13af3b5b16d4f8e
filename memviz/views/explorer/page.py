"""An explorer as one HTML file, with every frame that its controls can ask for."""

import base64
import gzip
from collections.abc import Iterator
from html import escape
from typing import Any

import msgspec
import numpy as np

from memviz.core.setup import FRAMEWORK_TITLES
from memviz.planning.search import STRATEGY
from memviz.support.progress import Progress, progress_bar
from memviz.support.table import Table
from memviz.support.units import format_count, format_size
from memviz.views.explorer import panels
from memviz.views.explorer.canvas import SCRIPT, asset
from memviz.views.explorer.exploration import SLIDERS, STRATEGIES, Exploration, Inspection
from memviz.views.scene import VIEWS, deciding_bytes, has_segments
from memviz.views.tables import layers

SAVED = "as saved"
_MOST_POINTS = 40
_MOST_ROWS = 5000
_OFFLINE = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
_PICTURE = (
    "The picture runs from left to right through {}. Each band is one tensor, from the moment "
    "that it is made to its last use, and the bands stack up to the memory in use."
)
_SLIDER = (
    "A plan saves memory by dropping tensors after the forward pass, and computing them again for "
    "the backward one. The slider under the picture goes through the best plans that were found: "
    "to the right they take less memory and more time. It starts at the plan that was saved. The "
    "grey shape is the same training without a plan."
)


def page_of(shown: Exploration | Inspection, progress: Progress) -> str:
    if isinstance(shown, Inspection):
        title, table = "What holds the peak", shown.subject.holders()
        content: dict[str, Any] = {"points": [_point(shown, SAVED)], "strategies": {}}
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
{"".join(f"<p>{escape(each)}</p>" for each in _introduction(shown))}
{panels.summary(shown.summary) if isinstance(shown, Inspection) else ""}
<div id="timeline"></div>
<form id="controls" hidden>
<label>plan <input type="range" name="budget" min="0"></label><output name="caption"></output>
<label>strategy <select name="strategy"></select></label>
</form>
<div id="why" class="memviz-why"></div>
<h2>{title}</h2>
{Table(table.head(_MOST_ROWS)).worded_html()}
</main>
<script type="application/json" id="content">{data}</script>
<script type="module">{SCRIPT}{asset("page.js")}</script>
</html>
"""


def _introduction(shown: Exploration | Inspection) -> Iterator[str]:
    """For a reader who has never seen memviz."""
    scene = shown.scene
    said = (
        f"Where the memory goes while this model trains: {scene.timeline.origin.label} by memviz."
    )
    if isinstance(shown, Inspection):
        yield f"{said} {_PICTURE.format('the run')}"
        return
    graph = shown.profile.graph
    card = f" The card is one {scene.capacity.label}." if scene.capacity else ""
    yield (
        f"{said} It is a {FRAMEWORK_TITLES[graph.framework]} model of "
        f"{format_count(graph.parameters)} parameters, at {', '.join(graph.sizes_in_words)}.{card}"
    )
    whole = "one iteration of training, with the weights and the optimizer"
    alone = "one forward and backward pass, above the weights"
    yield f"{_PICTURE.format(whole if scene.is_iteration else alone)} {_SLIDER}"


def _plans(shown: Exploration, progress: Progress) -> dict[str, Any]:
    """The slider's stops fall in memory, and the saved plan has its place among them."""
    count, visitor = len(shown.curve), shown.detached()
    stops = np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)
    rows = np.array(list(shown.curve))[stops]
    names = [name for name in STRATEGIES if name not in (SLIDERS, STRATEGY)]
    strategies, points = {}, [_point(shown, SAVED) | {"row": shown.point}]
    with progress_bar("Drawing", len(names) + len(rows), "plan", show=progress) as bar:
        for name in names:
            visitor.set_strategy(name)
            strategies[name] = _point(visitor, name)
            bar.update()
        for row in rows.tolist():
            visitor.set_point(row)
            if visitor.subject.figures() != shown.subject.figures():
                points.append(_point(visitor, "") | {"row": row})
            else:
                points[0]["row"] = row
            bar.update()
    return {"strategies": strategies, "points": sorted(points, key=lambda each: -each["bytes"])}


def _point(shown: Exploration | Inspection, name: str) -> dict[str, Any]:
    """With a frame for each view, where the notebook would draw another timeline for it."""
    if isinstance(shown, Inspection):
        return {"name": name, "caption": "", "frames": {"stack": _packed(shown)}}
    nbytes, visitor = deciding_bytes(shown.profile, shown.state.capacity), shown.detached()
    frames, differs = {}, has_segments(shown.profile) and shown.state.capacity is None
    for view in VIEWS if differs else VIEWS[:1]:
        if differs:
            visitor.set_look(shown.look._replace(view=view))
        frames[view] = _packed(visitor)
    caption = ", ".join(filter(None, [format_size(nbytes), name]))
    return {"name": name, "caption": caption, "bytes": nbytes, "frames": frames}


def _packed(shown: Exploration | Inspection) -> str:
    """Letters and digits, so that no name in it can be taken for markup."""
    content: dict[str, Any] = panels.frame_with_text(shown, editable=False)._asdict()
    if isinstance(shown, Exploration):
        content["why"] = panels.why_too_large(shown)
        content["kept"] = layers(shown.profile)["kept_bytes"].head(_MOST_ROWS).tolist()
    return base64.b64encode(gzip.compress(msgspec.json.encode(content), 6, mtime=0)).decode()
