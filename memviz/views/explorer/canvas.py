"""The explorer's picture and its figures. Python sends frames; `canvas.js` does the rest."""

from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from memviz.views.explorer.state import Look
from memviz.views.frames import Frame


def asset(*names: str) -> str:
    """A widget is one module, and this one needs no build step: its files are simply joined."""
    return "\n".join((Path(__file__).parent / name).read_text(encoding="utf-8") for name in names)


SCRIPT = asset("paint.js", "canvas.js")
_STEADY = ("chart", "roleKeys", "typeTexts", "reasonTexts")


def _traits(frame: Frame, look: Look) -> dict[str, Any]:
    drawing = dict(frame.drawing)
    steady = {key: drawing.pop(key) for key in _STEADY if key in drawing}
    return {"names": frame.names, "steady": steady, "frame": drawing, "look": look._asdict()}


class Canvas(widgets.Widget):  # type: ignore[misc]
    """What is drawn. It is no anywidget, since one that is slow to load never gets an update."""

    names = traitlets.Dict().tag(sync=True)
    steady = traitlets.Dict().tag(sync=True)
    """The parts of the drawing that a slider seldom changes."""
    frame = traitlets.Dict().tag(sync=True)
    look = traitlets.Dict().tag(sync=True)

    def __init__(self, frame: Frame, look: Look) -> None:
        # In the message that opens the widget, since its view may be drawn before any other comes.
        super().__init__(**_traits(frame, look))

    def show(self, frame: Frame, look: Look) -> None:
        with self.hold_sync():  # one message, with only what has changed
            for name, value in _traits(frame, look).items():
                setattr(self, name, value)


class CanvasView(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = f"{SCRIPT}\n{asset('notebook.js')}"
    _css = asset("explorer.css")

    canvas = traitlets.Instance(Canvas).tag(sync=True, **widgets.widget_serialization)
