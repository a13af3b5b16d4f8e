"""Any text as pdflatex can set it, with no package and in its default encoding."""

import unicodedata
from functools import cache

from anyascii import anyascii

_SPECIAL = {
    **{special: f"\\{special}" for special in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\ these two would be read as its options
    "*": "{*}",
    "−": "$-$",
    "–": "--",
    "…": r"\ldots{}",
    "×": r"$\times$",
    "√": r"$\surd$",
    **{e: f"\\{n}{{}}" for e, n in zip("ßæÆøØłŁ", ("ss", "ae", "AE", *"oOlL"), strict=True)},
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_GREEK = {
    unicodedata.lookup(f"GREEK {case} LETTER {name.replace('ambda', 'amda')}"): f"$\\{name}$"
    for case, names in (
        ("SMALL", "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi"),
        ("SMALL", "rho sigma tau upsilon phi chi psi omega"),
        ("CAPITAL", "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"),
    )
    for name in names.split()
}


def settable(text: str) -> str:
    """With Latin letters in place of those that it lacks."""
    letters = unicodedata.normalize("NFC", text)
    return "".join(e if _command(e) else anyascii(e) or "?" for e in letters)


def escaped(text: str) -> str:
    return "".join(map(_command, settable(text)))


@cache
def _command(letter: str) -> str:
    """Empty if it has none."""
    if letter.isascii():
        return _SPECIAL.get(letter, letter if letter.isprintable() else " ")
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        base = {"i": r"\i"}.get(base, base)
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return _SPECIAL.get(letter) or _GREEK.get(letter, "")
