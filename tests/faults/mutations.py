"""Seeded ways to spoil bytes, JSON values and arrays of integers. Each says what it did."""

import copy

ODD = [None, True, "", "x", "../x", "\x00", "object", "uint64", "choices", "pairs", "chat", 0.5, [], {}, [[]], [0] * 70]
EDGES = [0, 1, -1, 255, 1 << 31, 1 << 40, (1 << 60) - 1, (1 << 63) - 1, -(1 << 63)]


def of_bytes(rng, data):
    at, size = rng.randrange(len(data)), rng.choice([1, 1, 4, 40])
    pieces = {
        "cut": b"",
        "flip": bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
        "drop": data[at + size :],
        "noise": rng.randbytes(size) + data[at + size :],
        "nest": b"[" * 100_000 + data[at:],
    }
    how = rng.choice(list(pieces))
    return data[:at] + pieces[how], f"{how} at {at}"


def _places(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key, (*path, key)
        if isinstance(inner, dict | list):
            yield from _places(inner, (*path, key))


def _near(rng, number):
    return rng.choice([number - 1, number + 1, number + rng.randint(-50, 50), number * 2, rng.choice(EDGES)])


def of_json(rng, value):
    value = copy.deepcopy(value)
    if not (places := list(_places(value))):
        return value, "nothing"
    holder, key, path = rng.choice(places)
    old, draw = holder[key], rng.random()
    if draw < 0.15:
        del holder[key]
        return value, f"without {path}"
    if isinstance(old, bool):
        new = not old
    elif isinstance(old, int) and draw < 0.9:
        new = rng.choice([_near(rng, old)] * 9 + [1 << 70])
    else:
        alike = [other[name] for other, name, _ in places if type(other[name]) is type(old)]
        new = copy.deepcopy(rng.choice(alike if draw < 0.6 else ODD))
    holder[key] = new
    return value, f"{path} = {new!r:.60}"


def of_array(rng, array):
    array, done = array.copy(), []
    flat = array.reshape(-1)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.choice([0, len(flat) - 1, *(rng.randrange(len(flat)) for _ in range(6))])
        flat[at] = min(max(_near(rng, int(flat[at])), -(1 << 63)), (1 << 63) - 1)
        done.append(f"[{at}] = {flat[at]}")
    return array, ", ".join(done)
