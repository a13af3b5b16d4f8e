"""Progress of long work, on standard error or in the notebook."""

import sys
from typing import Any

_QUIET_SECONDS = 1.5


def progress_bar(label: str, total: int, unit: str, *, show: bool = True) -> Any:
    """A tqdm bar that appears once the work has proved long, and leaves nothing behind."""
    from tqdm.auto import tqdm

    watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        disable=not show,
        delay=_QUIET_SECONDS,
        mininterval=0.1 if watched else 5,
        leave=False,
    )
