"""Importing Paddle, and making sense of what it says."""

import re
import warnings
from typing import Any

from memviz.frameworks.complaints import as_clause, not_importable

_INSTALL = 'Install the `paddle` extra: `pip install ".[paddle]"` in a clone of memviz.'


def import_paddle() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")  # only extensions are compiled
            import paddle
    except (ImportError, OSError) as error:
        raise not_importable("Paddle", "paddle", error, _INSTALL) from None
    return paddle


def complaint(error: BaseException) -> str:
    """Paddle's error without its call stacks, hints and source locations."""
    text = re.split(r"Error Message Summary:\s*-*|\n\s*\w+Error: ", str(error))[-1]
    text = re.sub(r"(?s)\[Hint: .*|\(at \S+:\d+\).*|^\s*(\(\w+\)|\w+Error:)", "", text)
    return as_clause(text)
