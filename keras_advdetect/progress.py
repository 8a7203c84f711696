"""Progress on standard error: bars on a terminal or in a notebook, and plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal

from tqdm import tqdm

Verbose = bool | int | Literal["auto"]
Advance = Callable[[int], object]

SILENCE = 60  # seconds after which a long step writes another line to the log


@contextlib.contextmanager
def progress(label: str, total: int | None, verbose: Verbose) -> Iterator[Advance]:
    """Show one step of `total` units. It yields a function to call with the number of units just finished."""
    if not verbose or sys.stderr.isatty() or "ipykernel" in sys.modules:
        with tqdm(desc=label, total=total, unit="", disable=not verbose) as bar:
            yield bar.update
        return
    start = last_line = time.perf_counter()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        if time.perf_counter() - last_line > SILENCE:
            last_line = time.perf_counter()
            print(tqdm.format_meter(done, total, last_line - start, 0, label, unit=""), file=sys.stderr)

    yield advance
    print(f"{label}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
