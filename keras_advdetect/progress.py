"""Progress on standard error: bars on a terminal or in a notebook, and a line a step in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal

from tqdm import tqdm

Verbose = bool | int | Literal["auto"]


@contextlib.contextmanager
def progress(label: str, total: int | None, verbose: Verbose) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar by so many units."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    start = time.perf_counter()
    with tqdm(desc=label, total=total, unit="", disable=not (verbose and interactive)) as bar:
        yield bar.update
    if verbose and not interactive:
        print(f"{label}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
