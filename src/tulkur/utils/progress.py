"""A progress indicator on standard error."""

import sys
from collections.abc import Iterable, Iterator


def track_progress[Item](
    items: Iterable[Item], description: str, enabled: bool = True
) -> Iterator[Item]:
    """Yield `items`, and show how many have been consumed if standard error is a terminal."""
    if not (enabled and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    count_column = f"{description}: {{task.completed:,.0f}} lines"
    with Progress(
        SpinnerColumn(),
        count_column,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as progress:
        yield from progress.track(items)
