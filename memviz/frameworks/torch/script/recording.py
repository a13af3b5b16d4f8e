"""Watching a stretch of this very process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from memviz.frameworks.script.reports import Report, Request
from memviz.frameworks.torch.script.account import Account
from memviz.frameworks.torch.script.watch import Watch


@contextmanager
def watching(request: Request) -> Iterator[Report]:
    """The Report is whole once this has ended. Running out of memory ends it, and is no error."""
    Watch(account := Account(request, from_now=True))
    try:
        yield account.report
    except torch.OutOfMemoryError:
        if account.report.shortage is None:
            raise
    finally:
        account.close()
