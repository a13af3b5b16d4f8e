"""`Ways`: the changes that might make a training fit, each with its figure and its price."""

from collections.abc import Iterator
from html import escape
from typing import Any

from msgspec import Struct

from memviz.core.plan import Plan
from memviz.support.errors import UsageError, listing
from memviz.support.table import Table
from memviz.support.units import format_size

_TOP = 3
_SECTIONS = {True: "These leave training as it is", False: "These change training"}


class Way(Struct, frozen=True):
    name: str
    price: str
    change: str
    """The line to change or, for transformers' `Trainer`, its argument."""
    keeps_training: bool
    """Up to rounding."""
    options: dict[str, Any] = {}
    """Those of `trace` that ask for it."""
    plan: Plan | None = None
    reserved_bytes: int | None = None
    fits: bool | None = None
    problem: str = ""
    """Why it has no figure, if it has none."""

    @property
    def outcome(self) -> str:
        if self.reserved_bytes is None:
            return f"no figure ({self.problem.rstrip('.')})"
        return f"{format_size(self.reserved_bytes)}, {'fits' if self.fits else 'too large'}"

    def in_words(self, lead: str = "Price") -> str:
        return f"  {self.name}: {self.outcome}. {lead}: {self.price}.\n      {self.change}"


class Ways(Struct, frozen=True):
    """Predictions. Those that keep training come first, and in each part those that fit."""

    subject: str
    """A sentence on the training as it is."""
    rows: tuple[Way, ...]
    cheapest: Way | None
    """The cheapest way or combination that fits on one card."""
    assumed: str = ""

    def __iter__(self) -> Iterator[Way]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> Way:
        if found := next((each for each in self.rows if each.name == name), None):
            return found
        raise UsageError(f"There is no way {name!r}, only {listing(e.name for e in self.rows)}.")

    def table(self) -> Table:
        fields = ("keeps_training", "reserved_bytes", "fits", "price", "change", "problem")
        rows = {each.name: [getattr(each, name) for name in fields] for each in self.rows}
        table = Table(rows.values(), index=list(rows), columns=fields, dtype=object)
        return Table(table.rename_axis("way")).assuming(self.assumed)

    def top(self) -> str:
        """The cheapest that fits, then the best of the others."""
        others = sorted(self.rows, key=lambda each: (each != self.cheapest, not each.fits))
        shown = [each for each in others if each.reserved_bytes is not None][:_TOP]
        lead = "the cheapest first" if self.cheapest else "though nothing fits on this card alone"
        rows = (
            each.in_words("Price" if each.keeps_training else "It changes training")
            for each in shown
        )
        return "\n".join([f"What would help, as predicted, {lead}:", *rows]) * bool(shown)

    def __repr__(self) -> str:
        lines = [self.subject, self._verdict]
        for title, rows in self._sections():
            lines += [f"{title}:", *(each.in_words() for each in rows)]
        return "\n".join([*lines, self.assumed])

    def _repr_html_(self) -> str:
        def row(*cells: str, tag: str = "td", more: str = "") -> str:
            own = (f'<{tag}{more} style="text-align: left">{each}</{tag}>' for each in cells)
            return f"<tr>{''.join(own)}</tr>"

        headings = "Way", "Reserved, predicted", "Price", "Change"
        widths = "".join(f'<col style="width: {share}%">' for share in (20, 15, 25, 40))
        rows = [widths, row(*headings, tag="th")]
        for title, ways in self._sections():
            rows.append(row(title, tag="th", more=' colspan="4"'))
            for each in ways:
                words = map(escape, (each.name, each.outcome, each.price))
                rows.append(row(*words, f"<code>{escape(each.change)}</code>"))
        return (
            f'<div class="tex2jax_ignore"><p>{escape(self.subject)} {escape(self._verdict)}</p>'
            f"<table>{''.join(rows)}</table><p>{escape(self.assumed)}</p></div>"
        )

    @property
    def _verdict(self) -> str:
        if self.cheapest is None:
            return "Nothing that has a figure fits on this card alone."
        return f"The cheapest that fits: {self.cheapest.name}."

    def _sections(self) -> Iterator[tuple[str, list[Way]]]:
        for keeps, title in _SECTIONS.items():
            if rows := [each for each in self.rows if each.keeps_training == keeps]:
                yield title, rows
