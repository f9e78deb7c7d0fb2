"""Chunking, sampling and parallel mapping of unbounded iterables, in bounded memory."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Condition, Thread
from typing import Any

CHARACTERS_PER_ITEM = 400  # a chunk of longer items holds fewer


def count_pair_characters(pair: Sequence[Any]) -> int:
    """Return the total length of the source and the target, the first two fields of `pair`."""
    return len(pair[0]) + len(pair[1])


def iter_chunks[Item](
    items: Iterable[Item], size: int, get_length: Callable[[Any], int] = len
) -> Iterator[list[Item]]:
    """Yield lists of at most `size` consecutive items.

    A chunk ends early when the lengths of its items reach `size * CHARACTERS_PER_ITEM`.
    """
    chunk = []
    character_count = 0
    for item in items:
        chunk.append(item)
        character_count += get_length(item)
        if len(chunk) == size or character_count >= size * CHARACTERS_PER_ITEM:
            yield chunk
            chunk = []
            character_count = 0
    if chunk:
        yield chunk


class Reservoir[Item]:
    """A seeded uniform sample of at most `size` items from a stream (reservoir sampling)."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seen_count = 0  # the number of items offered
        self.generator = random.Random(seed)
        self.items: list[Item] = []

    def add(self, item: Item) -> None:
        """Offer `item` to the sample. Once the sample is full, it may replace an earlier item."""
        self.seen_count += 1
        if self.seen_count <= self.size:
            self.items.append(item)
            return
        index = int(self.generator.random() * self.seen_count)
        if index < self.size:
            self.items[index] = item

    def get_shuffled_items(self) -> list[Item]:
        """Return the sample in random order."""
        return self.generator.sample(self.items, len(self.items))


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Like `map` on `thread_count` threads, with at most `thread_count + 1` items in flight.

    As with `map`, an exception from `items` is raised after the results of all earlier items.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[Result]] = deque()
        iterator = iter(items)
        input_error = None
        while True:
            try:
                futures.append(pool.submit(function, next(iterator)))
            except StopIteration:
                break
            except Exception as error:
                input_error = error
                break
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
        if input_error:
            raise input_error


def iter_live_chunks(
    lines: Iterable[str], size: int, linger_seconds: float = 0.0
) -> Iterator[list[str]]:
    """Yield the lines that have arrived, at most `size` at a time, without waiting for more.

    A background thread reads `lines`, so interactive input gives chunks of one line, and piped
    input gives full chunks. A chunk that is not full first waits `linger_seconds` for more lines.
    """
    condition = Condition()
    pending_lines: list[str] = []
    character_count = 0
    is_finished = False
    input_error = None

    def can_reader_proceed() -> bool:
        is_full = len(pending_lines) >= size or character_count >= size * CHARACTERS_PER_ITEM
        return is_finished or not is_full

    def read_input() -> None:
        nonlocal character_count, is_finished, input_error
        try:
            for line in lines:
                with condition:
                    condition.wait_for(can_reader_proceed)
                    if is_finished:
                        return
                    pending_lines.append(line)
                    character_count += len(line)
                    condition.notify()
        except Exception as error:
            input_error = error
        finally:
            with condition:
                is_finished = True
                condition.notify()

    Thread(target=read_input, daemon=True).start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: pending_lines or is_finished)
                condition.wait_for(lambda: is_finished or not can_reader_proceed(), linger_seconds)
                chunk = pending_lines.copy()
                pending_lines.clear()
                character_count = 0
                condition.notify()
            if not chunk:
                break
            yield chunk
    finally:
        with condition:
            is_finished = True
            condition.notify()
    if input_error:
        raise input_error
