"""The long runs of docs/internals/order.md in slow and obvious Python, step by step. It builds on order_reference."""

import itertools
import math
from decimal import Context, Decimal
from fractions import Fraction

import order_reference as reference
from order_reference import Row

ONE = 10**15
SHARE_STAIRS, SIZE_STAIRS = 64, 1024
HALF = Fraction(1, 2)


def part(percentage):
    return Fraction(percentage[:-1]) / 100


def along(ramp, step, stairs):
    """How far a ramp (first step, steps, old value, new value, ...) has come at a step."""
    first, steps = ramp[:2]
    count = min(steps, stairs)
    for low, high in itertools.pairwise(number * steps // count for number in range(count + 1) if count):
        if first + low <= step < first + high:
            return Fraction(low + high, 2 * steps)
    return None


def size_at(ramp, step):
    _, _, old, new, multiple = ramp
    if (done := along(ramp, step, SIZE_STAIRS)) is None:
        return new
    return multiple * max(1, math.floor((old + (new - old) * done) / multiple + HALF))


def shares_at(ramp, step):
    _, _, old, new = ramp
    if (done := along(ramp, step, SHARE_STAIRS)) is None:
        return new
    return {name: math.floor(old[name] + (new[name] - old[name]) * done + HALF) for name in new}


def timetable(recipe, until):
    """The number of steps, and (batch size, seq_len, the phases that start) for each of `until` steps."""
    total, steps = recipe.get("total_tokens"), recipe.get("steps")
    sizes, seq_len = (0, 0, 0, recipe["batch_size"], 1), recipe["seq_len"]
    waiting, tokens, table = list(recipe.get("phases", [])), 0, []

    def has_come(phase, step):
        if "from" in phase:
            return tokens >= part(phase["from"]) * total if total else step >= part(phase["from"]) * steps
        return step >= phase["from_step"] if "from_step" in phase else tokens >= phase["from_tokens"]

    for step in range(until):
        if steps is None and total and tokens >= total:
            steps = step
        starting = [phase for phase in waiting if has_come(phase, step)]
        waiting = [phase for phase in waiting if not has_come(phase, step)]
        starting.sort(key=lambda phase: ("from" in phase, "from_tokens" in phase))
        for at, phase in enumerate(starting):
            seq_len, ramp = phase.get("seq_len", seq_len), phase.get("ramp", 0)
            if isinstance(ramp, str) and total:
                mean = Fraction(size_at(sizes, step) + phase.get("batch_size", sizes[3]), 2)
                ramp = math.ceil(part(ramp) * total / (mean * seq_len))
            elif isinstance(ramp, str):
                ramp = math.ceil(part(ramp) * steps)
            if "batch_size" in phase:
                sizes = step, ramp, size_at(sizes, step), phase["batch_size"], phase.get("batch_multiple", 1)
            starting[at] = phase | {"ramp": ramp}
        table.append((size_at(sizes, step), seq_len, starting))
        tokens += size_at(sizes, step) * seq_len
    assert not waiting
    return steps, table


def longest_rows(recipe, table):
    """Each step's max_seq_len."""
    restarts = [step for step, (_, _, phases) in enumerate(table) if step and any(p.get("restart") for p in phases)]
    found = []
    for first, end in itertools.pairwise([0, *restarts, len(table)]):
        lengths = {seq_len for _, seq_len, _ in table[first:end]}
        given = recipe.get("max_seq_len")
        fits = given and not (first and any(given % seq_len for seq_len in lengths))
        found += [given if fits else max(lengths)] * (end - first)
    return found


def interleaved(sizes):
    """For each place, the rest that gives its row."""
    order = []
    for number, size in enumerate(sizes):
        total, earlier = len(order) + size, iter(order)
        taken = [math.floor(Fraction(place * size, total) + HALF) for place in range(total + 1)]
        order = [number if after > before else next(earlier) for before, after in itertools.pairwise(taken)]
    return order


class Course:
    """A stream. `rests` has what is left of its pass: lists of [source, long row, inputs of it that are served]."""

    def __init__(self, name, source_at):
        self.name, self.source_at = name, source_at
        self.members, self.number, self.rests, self.order, self.is_begun = [], 0, [], [], False

    def whole_pass(self, names):
        sources = [self.source_at(name, self.longest if self.in_parts(name) else self.seq_len) for name in names]
        rows = [(source, row) for source in sources for row in source.rows(self.number)]
        stream = reference.Stream(self.name, sources)
        return [[*rows[stream.shuffled(self.number, place)], 0] for place in range(len(rows))]

    def in_parts(self, name):
        return self.source_at(name, self.seq_len).layout == "concat"

    def starts(self, source, row, served):
        """Where the rows begin that are left of a long row."""
        size = sum(map(len, row))
        return [at for at in range(served, size) if at == served or at % self.seq_len == 0]

    def change(self, members, seq_len, longest, restart):
        joined = [name for name in members if name not in self.members]
        is_new_length = bool(self.members) and (seq_len, longest) != (self.seq_len, self.longest)
        if self.members and not (joined or is_new_length or restart):
            return
        self.members, self.seq_len, self.longest = members, seq_len, longest
        if self.is_begun and (restart or (is_new_length and not self.in_parts(members[0]))):
            self.number, self.is_begun = self.number + 1, False
        if not self.is_begun:
            self.rests = [self.whole_pass(members)] if members else []
        elif joined:
            self.rests.append(self.whole_pass(joined))
        self.interleave()

    def interleave(self):
        self.rests = [rest for rest in self.rests if rest]
        self.order = interleaved([sum(len(self.starts(*item)) for item in rest) for rest in self.rests])

    def peek(self):
        source, row, served = self.rests[self.order[0]][0]
        if source.layout != "concat":
            return Row(source.name, row)
        cells = Row(None, row).cells[served : served + self.seq_len - served % self.seq_len]
        return Row(source.name, source.sequences(cells))

    def advance(self):
        rest = self.rests[self.order.pop(0)]
        if later := self.starts(*rest[0])[1:]:
            rest[0][2] = later[0]
        else:
            rest.pop(0)
        self.is_begun = bool(self.order)
        if not self.order:
            self.number += 1
            self.rests = [self.whole_pass(self.members)]
            self.interleave()


class Clock(reference.Clock):
    def cost(self, stream):
        return max(1, super().cost(stream))

    def take(self):
        stream = min(self.shares, key=self.due)
        row = self.next[stream]
        self.spent[stream] += self.cost(stream)
        stream.advance()
        self.next[stream] = stream.peek()
        return row


def exact_shares(asked, names, pool, sizes, temperature):
    """Without max_passes."""
    shares = dict.fromkeys(names, 0)
    shares |= {name: round(Fraction(str(share)) * ONE) for name, share in asked.items() if share != "auto"}
    rest = ONE - sum(shares.values())
    rest = rest if rest > 10**6 else 0
    context = Context(prec=40)
    power = context.divide(1, Decimal(str(temperature)))
    members = {name: [name] for name, share in asked.items() if share == "auto"} | ({"": pool} if pool else {})
    weights = {name: sum(Fraction(context.power(sizes[one], power)) for one in own) for name, own in members.items()}
    return shares | {name: math.floor(rest * weight / sum(weights.values())) for name, weight in weights.items()}


def run(recipe, data, bos_id=None, until=200):
    """Every step of a run with `steps` or `total_tokens`, all of whose phases start before step `until`."""
    steps, table = timetable(recipe, until)
    longest = longest_rows(recipe, table)
    keys = {name: recipe["sources"][name] for name in sorted(data)}
    by_rows = recipe.get("share_of") == "rows"
    made = {}

    def source_at(name, seq_len):
        if (name, seq_len) not in made:
            own = recipe | {"seq_len": seq_len}
            made[name, seq_len] = reference.Source(name, *data[name], keys[name], own, True, bos_id)
        return made[name, seq_len]

    names = [""] * any("share" not in own for own in keys.values()) + [name for name in keys if "share" in keys[name]]
    courses = [Course(name, source_at) for name in names]
    sizes = {}
    for name in keys:
        course = Course("", source_at)
        course.change([name], table[0][1], longest[0], False)
        sizes[name] = 0
        while not course.number:
            sizes[name] += table[0][1] if by_rows else max(1, course.peek().targets)
            course.advance()

    asked, ramp, clock, setting, levels = {}, None, None, None, []
    for step, (size, seq_len, phases) in enumerate(table):
        joined = [name for name, own in keys.items() if own.get("from_step", 0) == step]
        pool = [name for name, own in keys.items() if "share" not in own and own.get("from_step", 0) <= step]
        asked |= {name: keys[name]["share"] for name in joined if "share" in keys[name]}
        if not step:
            ramp = 0, 0, None, exact_shares(asked, names, pool, sizes, recipe.get("temperature", 1))
        for phase in phases:
            asked |= phase.get("shares", {})
        moving = [one for one in phases if one.get("shares")] or [one for one in phases if joined and one["ramp"]]
        target = exact_shares(asked, names, pool, sizes, recipe.get("temperature", 1))
        if moving or target != ramp[3]:
            length = (
                moving[-1]["ramp"] if moving else max(0, ramp[0] + ramp[1] - step) * (shares_at(ramp, step) != ramp[3])
            )
            ramp = step, length, shares_at(ramp, step), target
        shares = shares_at(ramp, step)
        restart = step > 0 and any(phase.get("restart") for phase in phases)
        starts_stage = bool(phases or joined)
        anew = starts_stage and recipe.get("order_version") == 1
        before, setting = setting, (shares, pool, seq_len, longest[step])
        if setting != before or restart or anew:
            owed = None if clock is None or anew else clock.owed()
            for course in courses:
                course.change([course.name] if course.name else pool, seq_len, longest[step], restart)
            clock = Clock(courses, shares, by_rows, owed)
        if starts_stage or setting != before or size != table[step - 1][0]:
            if step >= steps:
                break
            levels.append((step, seq_len, [], []))
        elif step >= steps + recipe.get("bucket", 0):
            break
        levels[-1][3].append(courses[0].number if pool else 0)
        levels[-1][2].append([clock.take() for _ in range(size)])
    found = []
    for first, seq_len, batches, epochs in levels:
        found += reference.grouped(batches, epochs, first, recipe | {"seq_len": seq_len}, recipe.get("seed", 0))
    return found[:steps]
