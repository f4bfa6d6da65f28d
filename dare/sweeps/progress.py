"""The progress bar, on standard error or in a notebook."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

LOG_EVERY = 10.0
"""Seconds between lines when standard error is a file."""


def in_notebook() -> bool:
    return Console().is_jupyter


@contextlib.contextmanager
def progress_bar(
    fits: int, cost: float, show: bool | None, what: str = "fits"
) -> Iterator[Callable[[int, float], None]]:
    """A function to call with the fits, and their guessed cost, that have just ended."""
    started = logged = time.monotonic()
    done, spent = 0, 0.0
    with _display(show if fits else False) as draw:

        def advance(count: int, price: float) -> None:
            nonlocal done, spent, logged
            if not count:
                return
            done, spent, now = done + count, spent + price, time.monotonic()
            left = datetime.timedelta(seconds=round((now - started) * max(cost / spent - 1, 0)))
            due = now - logged > LOG_EVERY or done == fits
            logged = now if due else logged
            draw(spent / cost, f"{done}/{fits} {what}, {left} left", due)

        draw(0.0, f"0/{fits} {what}", True)
        yield advance


@contextlib.contextmanager
def _display(show: bool | None) -> Iterator[Callable[[float, str, bool], None]]:
    console = Console(stderr=True)
    if show is not False and console.is_jupyter:
        from IPython.display import HTML, display

        handle = display(HTML(""), display_id=True)
        yield lambda share, text, _: handle.update(
            HTML(f'<progress value="{share:.3f}"></progress> {text}')
        )
    elif show is not False and console.is_terminal:
        with Progress(BarColumn(), TextColumn("{task.description}"), console=console) as bar:
            task = bar.add_task("", total=1)
            yield lambda share, text, _: bar.update(task, completed=share, description=text)
    else:
        yield lambda _, text, due: print(text, file=sys.stderr) if show and due else None
