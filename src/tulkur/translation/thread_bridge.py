"""Passes work between an event loop and threads in groups.

A thread that wakes after a decoder step finds the CPU caches full of weights, so the first request
that it handles costs several times as much as the following ones.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any

GROUPS_IN_FLIGHT = 3  # the number of awaited futures, divided by the size of a group
# Limits on the time for which a result waits for the rest of its group.
MAX_DELAY_SECONDS = 0.025
MAX_DELAY_FRACTION = 0.5  # of the time that the result took

type _Call = tuple[asyncio.Future[Any], Callable[[], Any]]


class ThreadBridge:
    """Replaces `run_in_executor` and `wrap_future` for the tasks of the running event loop."""

    def __init__(self, executor: Executor) -> None:
        self.loop = asyncio.get_running_loop()
        self._executor = executor
        self._pending_calls: list[_Call] = []
        self._awaited_count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._lock = Lock()  # for the two attributes below
        self._ready_waiters: list[asyncio.Future[None]] = []
        self._is_group_complete = False

    def call_in_thread[Result](self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        """Run a quick `function` on the executor, with the others of this loop iteration."""
        if not self._pending_calls:
            self.loop.call_soon(self._submit_calls)
        waiter = self.loop.create_future()
        self._pending_calls.append((waiter, function))
        return waiter

    def _submit_calls(self) -> None:
        self._executor.submit(self._run_calls, self._pending_calls)
        self._pending_calls = []

    def _run_calls(self, calls: list[_Call]) -> None:
        setters: list[_Call] = []
        for waiter, function in calls:
            try:
                setters.append((waiter, partial(waiter.set_result, function())))
            except BaseException as error:
                setters.append((waiter, partial(waiter.set_exception, error)))
        self._call_in_loop(partial(_resolve_waiters, setters))

    async def wait_for[Result](self, future: Future[Result]) -> Result:
        """Return the result of `future`, and cancel it if the task is cancelled.

        While many futures are awaited, a result may be up to `MAX_DELAY_SECONDS` late.
        """
        waiter = self.loop.create_future()
        self._awaited_count += 1
        future.add_done_callback(partial(self._add_ready_waiter, waiter, time.monotonic()))
        try:
            await waiter
        except asyncio.CancelledError:
            future.cancel()
            raise
        finally:
            self._awaited_count -= 1
        return future.result()

    def _add_ready_waiter(
        self, waiter: asyncio.Future[None], start_time: float, _: Future[Any]
    ) -> None:
        """Wake a complete group, or start the timer of a new one. Runs on any thread."""
        callback: Callable[[], None]
        with self._lock:
            self._ready_waiters.append(waiter)
            if self._is_group_complete:
                return
            if len(self._ready_waiters) >= self._awaited_count // GROUPS_IN_FLIGHT:
                self._is_group_complete = True
                callback = self._wake_waiters
            elif len(self._ready_waiters) == 1:
                delay = MAX_DELAY_FRACTION * (time.monotonic() - start_time)
                callback = partial(self._start_timer, min(delay, MAX_DELAY_SECONDS))
            else:
                return
        self._call_in_loop(callback)

    def _start_timer(self, delay: float) -> None:
        if self._timer is None:
            self._timer = self.loop.call_later(delay, self._wake_waiters)

    def _wake_waiters(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        with self._lock:
            waiters = self._ready_waiters
            self._ready_waiters = []
            self._is_group_complete = False
        for waiter in waiters:
            if not waiter.cancelled():
                waiter.set_result(None)

    def _call_in_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop is closed, so no task is waiting
            self.loop.call_soon_threadsafe(callback)


def _resolve_waiters(setters: list[_Call]) -> None:
    for waiter, set_outcome in setters:
        if not waiter.cancelled():
            set_outcome()
