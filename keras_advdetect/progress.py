"""Progress on standard error: bars on a terminal or in a notebook, and in a log a line a step, or a minute."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal

from tqdm import tqdm

Verbose = bool | int | Literal["auto"]
Advance = Callable[[int], object]

SILENCE = 60  # the most seconds between two lines of a log, while a step advances


@contextlib.contextmanager
def progress(label: str, total: int | None, verbose: Verbose) -> Iterator[Advance]:
    """Yield a function that advances the step by so many units."""
    if not verbose or sys.stderr.isatty() or "ipykernel" in sys.modules:
        with tqdm(desc=label, total=total, unit="", disable=not verbose) as bar:
            yield bar.update
        return
    start = told = time.perf_counter()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, told
        done += count
        if time.perf_counter() - told > SILENCE:
            told = time.perf_counter()
            print(tqdm.format_meter(done, total, told - start, 0, label, unit=""), file=sys.stderr)

    yield advance
    print(f"{label}: {time.perf_counter() - start:.1f} s", file=sys.stderr)
