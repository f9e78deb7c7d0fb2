"""One corrector shared by many asyncio tasks, whose lines are corrected in common batches."""

import asyncio
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from tulkur.correction.corrector import Corrector
from tulkur.correction.edits import Edit
from tulkur.correction.wrapping import rechunk_at_sentence_ends
from tulkur.utils.iterators import iter_chunks

CHUNK_SIZE = 32  # lines; a long text alternates with other requests in such chunks
BATCH_CHARACTERS = 20_000


def _split_between_sentences(text: str) -> list[str]:
    """Split `text` at line ends into chunks, each ending with a whole sentence where one can."""
    return [
        "\n".join(lines)
        for lines in rechunk_at_sentence_ends(iter_chunks(text.split("\n"), CHUNK_SIZE))
    ]


class AsyncCorrector:
    """Runs `corrector` on a background thread, and batches the lines of concurrent requests."""

    def __init__(self, corrector: Corrector) -> None:
        corrector.move_to_gpu()
        self.corrector = corrector
        self.pending_chunks = deque[tuple[str, Future[list[Edit]]]]()
        self.executor = ThreadPoolExecutor(1, thread_name_prefix="tulkur-scheduler")

    async def find_edits(self, text: str) -> list[Edit]:
        """Return what `Corrector.edits` returns. Cancelling the task drops its pending chunks."""
        edits: list[Edit] = []
        offset = 0
        chunks = await asyncio.to_thread(_split_between_sentences, text)
        for chunk in chunks:
            future = Future[list[Edit]]()
            self.pending_chunks.append((chunk, future))
            self.executor.submit(self._correct_batch)
            for edit in await asyncio.wrap_future(future):
                edits.append(edit.shift(offset))
            offset += len(chunk) + 1
        return edits

    def _correct_batch(self) -> None:
        """Correct pending chunks up to `BATCH_CHARACTERS`, and resolve their futures."""
        batch = []
        character_count = 0
        while self.pending_chunks and character_count < BATCH_CHARACTERS:
            chunk, future = self.pending_chunks.popleft()
            if future.set_running_or_notify_cancel():
                batch.append((chunk, future))
                character_count += len(chunk)
        try:
            corrections = list(self.corrector.stream(chunk for chunk, _ in batch))
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), correction in zip(batch, corrections, strict=True):
                future.set_result(correction.edits)
