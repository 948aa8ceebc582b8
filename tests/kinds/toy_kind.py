"""A whole kind in one module. A record is a series of readings, and a row of a batch is their count and their sum."""

import numpy as np

from tokenloom.batch.shape import BatchShape, Formatter
from tokenloom.kinds.display import Display
from tokenloom.kinds.encoder import hash_tokens
from tokenloom.kinds.kind import Kind
from tokenloom.order.layouts import LayoutOptions
from tokenloom.order.single import Single
from tokenloom.order.stream import EMPTY
from tokenloom.recipe.key_groups import KeyGroup
from tokenloom.store.column_reader import ColumnReader
from tokenloom.store.columns import Column
from tokenloom.store.shard import Encoded

READINGS = Column("readings", "token")


class SeriesKeys(KeyGroup):
    stage = "encode"

    scale: float = 1


class SeriesEncoder:
    kind, masked, python_bound, portable = "series", False, False, False
    bos_id = wanted = detected = None

    def __init__(self, scale):
        self.scale, self.notes = scale, []

    def review(self, records, opening):
        return []

    def encode(self, records):
        lengths = np.array([len(record["readings"]) for record in records])
        tokens = np.ones(lengths.sum(), np.uint8)
        readings = np.concatenate([record["readings"] for record in records]) * self.scale
        hashes = np.repeat(hash_tokens(tokens, lengths)[:, None], 3, axis=1)
        extras = {"readings": readings.astype(np.float64)}
        yield Encoded(tokens, lengths, np.arange(len(records)), hashes, lengths, extras=extras, columns=(READINGS,))


class OneInEachRow(LayoutOptions):
    def make_layout(self, setting, bos_id):
        return Single(setting)


class SeriesShape(BatchShape, Formatter):
    answers, rows_key = frozenset({"sum"}), "count"

    def formatter(self, presentation):
        self.readers = [ColumnReader(source.files, READINGS) for source in self.sources]
        return self

    def write(self, plan, step, start, stop):
        rows = plan.own[start:stop]
        found = [
            np.zeros(0) if number == EMPTY else self.readers[number].lists(*self.sources[number].index.home(row))[0]
            for number, row in zip(rows.source, rows.row[:, None], strict=True)
        ]
        return {"count": np.array(list(map(len, found))), "sum": np.array(list(map(np.sum, found)))}, None


class SeriesDisplay(Display):
    def rows(self, seq_len):
        return "series of readings"


class Series(Kind):
    name, batches, roles, key_groups = "series", "series", (), (SeriesKeys,)
    display, needs_seq_len = SeriesDisplay(), False

    def matcher(self, source):
        return lambda record: "readings" in record

    def encoder(self, source, definition, base, first):
        return SeriesEncoder(SeriesKeys.read(source).scale)

    def shape(self):
        return SeriesShape

    def for_order(self, recipe):
        return recipe.model_copy(update={"share_of": "rows", "seq_len": 1})

    def layout_options(self, source, training, augment, vocabulary):
        return OneInEachRow("single", True, "drop")
