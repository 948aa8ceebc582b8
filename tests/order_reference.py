"""docs/internals/order.md in slow and obvious Python. Shares no code with tokenloom.

A source is a list of documents, and a document is a list of (token, whether it is trained). A row is a list of
sequences, each of which counts its positions from 0, and a sequence is a list of cells.
"""

import functools
import itertools
import json
import math
from fractions import Fraction
from typing import NamedTuple

import lanes_reference
import xxhash

GROUP_TOKENS, GROUPS_AT_ONCE, PACK_BLOCK = 2**20, 64, 4096
IGNORE = -100


class Cell(NamedTuple):
    input: int
    target: int
    document: int
    offset: int


class Row(NamedTuple):
    source: str | None
    sequences: list
    address: int = 0

    @property
    def cells(self):
        return [cell for sequence in self.sequences for cell in sequence]

    @property
    def targets(self):
        return sum(cell.target != IGNORE for cell in self.cells)


class Step(NamedTuple):
    rows: list
    width: int
    epoch: int


EMPTY = Row(None, [])
PADDING = Cell(0, IGNORE, -1, -1)


def key(*parts):
    return xxhash.xxh3_64_intdigest(json.dumps(parts, separators=(",", ":")).encode())


def mix(state, value):
    z = (state + 0x9E3779B97F4A7C15 * (value + 1)) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def draw(key, number, index):
    return mix(mix(key, number), index) >> 1


def permute(key, number, size, index):
    subkey = mix(key, number)
    if size <= 64:
        items = list(range(size))
        for last in range(size - 1, 0, -1):
            other = (mix(subkey, last) >> 32) * (last + 1) >> 32
            items[last], items[other] = items[other], items[last]
        return items.index(index)
    bits = (size - 1).bit_length()
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(index, lows)
        for step in (0, 2, 4):
            high ^= mix(subkey, 8 * low + step) % highs
            low ^= mix(subkey, 8 * high + step + 1) % lows
        index = high * lows + low
        if index < size:
            return index


def cut(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def has_target(cells):
    return any(cell.target != IGNORE for cell in cells)


def best_fit(lengths, width):
    """Rows of lengths, in the order in which they got their last one."""
    rows = []
    for length in sorted(lengths, reverse=True):
        fitting = [at for at, row in enumerate(rows) if sum(row) + length <= width]
        row = rows.pop(max(fitting, key=lambda at: sum(rows[at]))) if fitting else []
        rows.append([*row, length])
    return rows


class Source:
    def __init__(self, name, documents, masked, keys, recipe, training, bos_id):
        self.name, self.documents, self.masked, self.keys, self.bos_id = name, documents, masked, keys, bos_id
        self.seq_len, self.shuffle, self.training = recipe["seq_len"], recipe.get("shuffle", True), training
        self.seed = recipe.get("seed", 0) if training else 0
        self.layout, self.isolate = keys.get("layout", "concat"), keys.get("isolate", False)
        if self.layout == "random" and not training:
            self.layout = "concat"
        if self.layout == "pack" and len(documents) == 1:
            self.layout = "windows"
        self.align = recipe.get("align", 1)
        self.rows = functools.cache(lambda p: [list(map(self.aligned, row)) for row in getattr(self, self.layout)(p)])

    def aligned(self, cells):
        return cells + [PADDING] * (-len(cells) % self.align)

    def key(self, purpose):
        return key(self.seed, self.name, purpose)

    def cells(self, number, following=None):
        """A document's inputs. Where another document follows it, its last token is one too."""
        document = self.documents[number]
        targets = document[1:] + ([] if following is None else self.documents[following][:1])
        return [
            Cell(document[at][0], token if trained else IGNORE, number, at)
            for at, (token, trained) in enumerate(targets)
        ]

    @functools.cached_property
    def ring(self):
        return self.joined(list(range(len(self.documents))))

    def joined(self, numbers):
        if self.isolate:
            return [cell for number in numbers for cell in self.aligned(self.cells(number))]
        return [cell for pair in itertools.pairwise(numbers + numbers[:1]) for cell in self.cells(*pair)]

    def is_dense(self, number):
        cells = self.joined([number])
        return has_target(cells) and 2 * sum(cell.target == IGNORE for cell in cells) < self.seq_len

    def document_order(self, number):
        moved = numbers = list(range(len(self.documents)))
        if self.shuffle != "documents" or not self.training:
            return numbers
        rest = []
        if self.masked:
            dense = list(filter(self.is_dense, numbers))
            moved, rest = dense[:-1], dense[-1:] + [other for other in numbers if other not in dense]
        return [moved[permute(self.key("documents"), number, len(moved), at)] for at in range(len(moved))] + rest

    def arc(self, offset, count):
        return [self.ring[(offset + at) % len(self.ring)] for at in range(count)]

    def sequences(self, cells):
        found = []
        for at, cell in enumerate(cells):
            if not at or (self.isolate and cell.offset == 0):
                found.append([])
            found[-1].append(cell)
        return found

    def concat(self, number):
        turns = self.training and self.shuffle and not self.masked and self.ring
        ring, unit = self.joined(self.document_order(number)), self.align if self.isolate else 1
        turn = draw(self.key("turn"), number, 0) % (len(ring) // unit) * unit if turns else 0
        cells = ring[turn:] + ring[:turn]
        return [self.sequences(row) for row in cut(cells, self.seq_len) if has_target(row)]

    def random(self, number):
        size, rows = len(self.ring), []
        count, trained = min(self.seq_len, size), [at for at, cell in enumerate(self.ring) if cell.target != IGNORE]
        for row in range(len(cut(self.ring, self.seq_len)) if trained else 0):
            for attempt in range(17):
                drawn = draw(key(self.key("offset"), attempt) if attempt else self.key("offset"), number, row)
                if attempt < 16:
                    ahead = [at for at, cell in enumerate(self.arc(drawn, self.seq_len)) if cell.offset == 0]
                    cells = self.arc(drawn + (ahead[0] if ahead else 0), count)
                else:
                    cells = self.arc(trained[drawn % len(trained)] + 1 - count, count)
                if has_target(cells):
                    break
            rows.append(self.sequences([cells[0]._replace(input=self.bos_id), *cells[1:]]))
        return rows

    def pieces(self, numbers):
        found = []
        for number in numbers:
            parts = cut(self.cells(number), self.seq_len)
            if len(parts) > 1:
                parts = {"split": parts, "truncate": parts[:1], "drop": []}[self.keys.get("overflow", "split")]
            found += filter(has_target, parts)
        return found

    def windows(self, number):
        crop, rows = self.keys.get("crop") if self.training else None, []
        for row, piece in enumerate(self.pieces(range(len(self.documents)))):
            if crop and piece[0].offset == 0 and (most := len(piece) - crop.get("min_remaining", 8)) > 0:
                hit = draw(self.key("crop"), number, row) < int(Fraction(str(crop["probability"])) * 2**63)
                rest = piece[1 + draw(self.key("crop length"), number, row) % most :]
                piece = rest if hit and has_target(rest) else piece
            rows.append([piece])
        return rows

    def pack(self, number):
        numbers = range(len(self.documents))
        if self.shuffle in (True, "documents"):
            return self.packed(self.pieces(numbers), number)
        rows = [row for block in cut(numbers, PACK_BLOCK) for row in self.packed(self.pieces(block), None)]
        rows = [sorted(row, key=lambda piece: piece[0][2:]) for row in rows]
        return sorted(rows, key=lambda row: row[0][0][2:])

    def packed(self, pieces, number):
        pieces = list(map(self.aligned, pieces))
        waiting = {}
        for length in set(map(len, pieces)):
            same = [piece for piece in pieces if len(piece) == length]
            if number is not None:
                key, own = self.key("pack"), number * 2**27 + length
                same = [same[permute(key, own, len(same), at)] for at in range(len(same))]
            waiting[length] = same
        return [[waiting[length].pop(0) for length in row] for row in best_fit(map(len, pieces), self.seq_len)]


class Stream:
    def __init__(self, name, sources):
        self.name, self.sources, self.place = name, sources, 0
        self.size = sum(len(source.rows(0)) for source in sources)

    def shuffled(self, number, place):
        first = self.sources[0]
        rows_key, blocks_key = key(first.seed, self.name, "rows"), key(first.seed, self.name, "blocks")
        if first.shuffle == "lanes":
            return lanes_reference.row_at(self, number, place, key, draw, permute, PACK_BLOCK)
        if first.shuffle != "blocks":
            return permute(rows_key, number, self.size, place) if first.shuffle else place
        block = max(1, GROUP_TOKENS // first.seq_len)
        span = block * GROUPS_AT_ONCE
        window, inside = divmod(place, span)
        own, size = number * (self.size // span + 1) + window, min(span, self.size - window * span)
        which, inside = divmod(window * span + permute(rows_key, own, size, inside), block)
        if which < self.size // block:
            which = permute(blocks_key, number, self.size // block, which)
        return which * block + inside

    def peek(self):
        number, place = divmod(self.place, self.size)
        row = self.shuffled(number, place)
        address = lanes_reference.address(self, place, row, key)
        for source in self.sources:
            if row < len(source.rows(number)):
                return Row(source.name, source.rows(number)[row], address)
            row -= len(source.rows(number))
        raise AssertionError


class Clock:
    """Serves the rows of one set of shares. `owed` is what the streams lack from earlier ones."""

    def __init__(self, streams, shares, by_rows, owed=None):
        self.shares = {stream: shares[stream.name] for stream in streams if shares[stream.name]}
        self.spent, self.by_rows = dict.fromkeys(self.shares, 0), by_rows
        self.owed_before = owed or dict.fromkeys(streams, 0)
        self.next = {stream: stream.peek() for stream in self.shares}

    def cost(self, stream):
        return 1 if self.by_rows else self.next[stream].targets

    def due(self, stream):
        equals = [other for other, share in self.shares.items() if share == self.shares[stream]]
        part = (equals.index(stream) + Fraction(1, 2)) / len(equals)
        credit = math.floor(self.owed_before[stream] + Fraction(1, 2))
        return (self.spent[stream] + part * self.cost(stream) - credit) / self.shares[stream]

    def owed(self):
        rate = Fraction(sum(self.spent.values()), sum(self.shares.values()))
        return {
            stream: before + rate * self.shares.get(stream, 0) - self.spent.get(stream, 0)
            for stream, before in self.owed_before.items()
        }

    def take(self):
        stream = min(self.shares, key=self.due)
        row = self.next[stream]
        self.spent[stream] += self.cost(stream)
        stream.place += 1
        self.next[stream] = stream.peek()
        return row


def exact_shares(asked, pooled):
    shares = {name: round(Fraction(str(share)) * 10**15) for name, share in asked.items()}
    rest = 10**15 - sum(shares.values())
    return shares | {"": rest if pooled and rest > 10**6 else 0}


def grouped(batches, epochs, first, recipe, seed):
    """The steps of one epoch or phase."""
    if not recipe.get("bucket"):
        return [Step(rows, recipe["seq_len"], epoch) for rows, epoch in zip(batches, epochs, strict=True)]
    steps = []
    for group in cut(batches, recipe["bucket"]):
        by_length = cut(sorted(itertools.chain(*group), key=lambda row: len(row.cells)), len(group[0]))
        number = first + len(steps)
        for at in range(len(group)):
            rows = by_length[permute(key(seed, "bucket"), number, len(group), at)]
            width = next(
                width
                for width in itertools.count(8, 8)
                if width >= len(rows[-1].cells) and width % recipe.get("align", 1) == 0
            )
            steps.append(Step(rows, min(width, recipe["seq_len"]), epochs[len(steps)]))
    return steps


def run(recipe, data, training=True, bos_id=None):
    """Every step. `data` is {name: (documents, whether they have a mask)}. None if a source gives no row."""
    sources = [Source(name, *data[name], recipe["sources"][name], recipe, training, bos_id) for name in sorted(data)]
    if not all(source.rows(0) for source in sources):
        return None
    asked = {source.name: source.keys["share"] for source in sources if training and "share" in source.keys}
    pooled = [source for source in sources if source.name not in asked]
    streams = [Stream("", pooled)] if pooled else []
    streams += [Stream(source.name, [source]) for source in sources if source.name in asked]
    by_rows, size, seed, steps = recipe.get("share_of") == "rows", recipe["batch_size"], sources[0].seed, []

    if not training or "steps" not in recipe:
        clock, pool = Clock(streams, exact_shares(asked, True), by_rows), streams[0]
        for epoch in range(recipe.get("epochs", 1) if training else 1):
            rows = []
            while pool.place < (epoch + 1) * pool.size:
                rows.append(clock.take())
            while min(map(clock.due, clock.shares)) < Fraction(clock.spent[pool], clock.shares[pool]):
                rows.append(clock.take())
            rows += [] if training and recipe.get("drop_last") else [EMPTY] * (-len(rows) % size)
            batches = [batch for batch in cut(rows, size) if len(batch) == size]
            steps += grouped(batches, [epoch] * len(batches), len(steps), recipe, seed)
        return steps

    phases = {0: {}} | {phase["from_step"]: phase for phase in recipe.get("phases", [])}
    clock = shares = None
    for first, end in itertools.pairwise([*phases, None]):
        asked, size = asked | phases[first].get("shares", {}), phases[first].get("batch_size", size)
        before, shares, batches, epochs = shares, exact_shares(asked, pooled), [], []
        if clock is None or recipe.get("order_version") == 1:
            clock = Clock(streams, shares, by_rows)
        elif shares != before:
            clock = Clock(streams, shares, by_rows, clock.owed())
        # A group does not depend on `steps`, so the last one is completed.
        for _ in range(first, recipe["steps"] + recipe.get("bucket", 0) if end is None else end):
            epochs.append(streams[0].place // streams[0].size if pooled else 0)
            batches.append([clock.take() for _ in range(size)])
        steps += grouped(batches, epochs, first, recipe, seed)
    return steps[: recipe["steps"]]


def rows_of_rank(step, rank, world_size):
    return (step.rows + [EMPTY] * (-len(step.rows) % world_size))[rank::world_size]


def padded(sequences, width):
    columns = [
        (cell.input, cell.target, position, number)
        for number, sequence in enumerate(sequences, 1)
        for position, cell in enumerate(sequence)
    ]
    columns += [(0, IGNORE, position, 0) for position in range(width - len(columns))]
    return [list(plane) for plane in zip(*columns, strict=True)]


def batch(step, rank, world_size, format, segmented, align=1):
    rows, width = [row.sequences for row in rows_of_rank(step, rank, world_size)], step.width
    if format == "flat":
        rows = [list(itertools.chain(*rows))]
        lengths = list(map(len, rows[0])) or [align]
        width = sum(lengths)
    inputs, targets, positions, segments = map(list, zip(*(padded(row, width) for row in rows), strict=True))
    if format == "shifted":
        found = {"input_ids": inputs, "targets": targets, "position_ids": positions}
        return found | {"segment_ids": segments} if segmented else found
    found = {
        "input_ids": inputs,
        "shift_labels": targets,
        "labels": [[IGNORE, *row[:-1]] for row in targets],
        "position_ids": positions,
        "use_cache": False,
        "num_items_in_batch": max(1, sum(row.targets for row in step.rows)) / world_size,
    }
    if format == "hf":  # over the rows end to end, with each row's padding as one more sequence
        lengths = [n for row in rows for n in [*map(len, row), width - sum(map(len, row))] if n]
    for side in "qk" if format == "flat" or segmented else "":
        found |= {f"cu_seq_lens_{side}": [0, *itertools.accumulate(lengths)], f"max_length_{side}": max(lengths)}
    return found


def segments(rows):
    """(row, source, document, start, count) of each stretch of one document."""
    found = []
    for number, row in enumerate(rows):
        for sequence in row.sequences:
            for at, cell in enumerate(sequence):
                if not at or cell.offset == 0:
                    found.append([number, row.source, cell.document, cell.offset, 0])
                found[-1][-1] += cell != PADDING
    return list(map(tuple, found))


def below(seed, number, size):
    return (mix(seed, number) >> 32) * size >> 32


def happens(drawn, probability):
    return drawn < math.floor(Fraction(str(probability)) * 2**63)


def fill_in_the_middle(document, start, count, seed, rate, spm, sentinels, bos, eos):
    """The tokens of a piece under `fim`: all but the last are inputs, and all but the first are targets."""
    text = document[start : start + count + 1]
    if not happens(seed, rate):
        return text
    head = []
    if start > 0:
        text = text[1:]
    elif text[0] == bos:
        head = [text.pop(0)]
    if text[-1:] == [eos]:
        text.pop()
    low, high = sorted(below(seed, number, len(text) + 1) for number in (1, 2))
    prefix, middle, suffix = text[:low], text[low:high], text[high:]
    pre, suf, mid = sentinels
    if happens(mix(seed, 0) >> 1, spm):
        return [*head, pre, suf, *suffix, mid, *prefix, *middle, eos]
    return [*head, pre, *prefix, suf, *suffix, mid, *middle, eos]


def masked(text, seed, rate, mask, text_ids):
    """The inputs and the targets of a piece's text under `mlm`, without CLS and SEP."""
    wanted = max(1, math.floor(len(text) * Fraction(str(rate)) + Fraction(1, 2)))
    inputs = list(text)
    targets = [IGNORE] * len(text)
    places = [place for place, token in enumerate(text) if token in text_ids]
    controls = [place for place, token in enumerate(text) if token not in text_ids]
    for turn in range(min(wanted, len(places))):
        other = turn + below(seed, 3 * turn, len(places) - turn)
        places[turn], places[other] = places[other], places[turn]
        fate = below(seed, 3 * turn + 1, 10)
        if fate < 8:
            inputs[places[turn]] = mask
        elif fate == 8:
            inputs[places[turn]] = text_ids[below(seed, 3 * turn + 2, len(text_ids))]
    for place in (places + controls)[:wanted]:
        targets[place] = text[place]
    return inputs, targets
