"""Fills shards from other tools' token files. Such a shard has everything but the tokens, which stay in place."""

from collections.abc import Generator, Iterator

import numpy as np

from tokenloom.arrays import Array
from tokenloom.preparing.pipeline import BuildContext, Piece, Pipeline
from tokenloom.preparing.tasks import Task
from tokenloom.store.foreign.file import TokenFile
from tokenloom.store.foreign.scan import Scanned, Separator, scan
from tokenloom.store.shard import Shard, ShardWriter

IDS = "ids"
"""An array of three numbers: the shard's largest id, and the least and the greatest id that starts a document."""
# What a shard stores for each document, rounded up.
_DOCUMENT_BYTES = 64


class TokenPipeline(Pipeline[Scanned]):
    """Finds and hashes the documents of token files. The size of a piece is its number of documents."""

    def __init__(
        self,
        files: list[TokenFile],
        separator: Separator | None,
        token_bytes: Array | None,
        shard_bytes: int,
        context: BuildContext,
    ) -> None:
        """`files` has one for each of the job's inputs."""
        super().__init__(shard_size=shard_bytes // _DOCUMENT_BYTES)
        self._files = files
        self._separator = separator
        self._token_bytes = token_bytes
        self._context = context

    def pieces(self, task: Task, finished: list[Shard]) -> Generator[Piece[Scanned]]:
        file = self._files[task.first_input]
        skipped = sum(shard.info.counts["records"] for shard in finished)
        for scanned in scan(file, self._separator, self.shard_size, self._token_bytes):
            progress = int(scanned.lengths.sum()) * file.itemsize
            if skipped > 0:
                skipped -= scanned.seen
                self._context.meter.advance(progress)
            else:
                yield Piece(content=scanned, size=scanned.seen, progress=progress)

    def write(self, task: Task, contents: Iterator[Scanned], writer: ShardWriter) -> None:
        largest = 0
        least_first = 1 << 32
        greatest_first = 0
        writer.counts.update(records=0, empty=0)
        for scanned in contents:
            writer.add_documents(scanned.lengths, scanned.hashes, 0, scanned.numbers, scanned.sizes)
            writer.counts.update(records=scanned.seen, empty=scanned.seen - len(scanned.lengths))
            largest = max(largest, scanned.largest)
            if len(scanned.firsts):
                least_first = min(least_first, int(scanned.firsts.min()))
                greatest_first = max(greatest_first, int(scanned.firsts.max()))
        writer.append(IDS, np.array([largest, least_first, greatest_first], np.int64))

    def close(self) -> None:
        pass
