"""Native loops over protobuf's encoding of tf.train.Example and SequenceExample.

    record:       1 Features, 2 FeatureLists     Each is 1 Entry, repeated.
    Entry:        1 name, 2 Feature or FeatureList
    FeatureList:  1 Feature, repeated
    Feature:      1 bytes, 2 floats, 3 integers  Each is 1 value, repeated and perhaps packed.

Every length is checked against the message around it, so no load leaves a record. A kernel that
meets anything else leaves with the number of the record, plus one.
"""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from towerfeed.inputs.native.jit import I32, I64, U8, Compiled, Kernel, Value, Variable, once

BYTES, FLOATS, INTEGERS = 1, 2, 3
KIND, COUNT, STEPS, FEWEST, MOST, FACTS = range(6)  # What `values` finds for a key in a record.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


class _Field(NamedTuple):
    """`start` and `end` are the addresses of its content. `number` is a varint's value."""

    tag: Value
    start: Value
    end: Value
    number: Value

    def has(self, field: int, wire: int = _SIZED) -> Value:
        return self.tag.equals(field << 3 | wire)


class _Walk:
    """Emits the reading of one record."""

    def __init__(self, k: Kernel, record: Value) -> None:
        self.k, self._fault = k, record + 1

    def refuse(self, condition: Value) -> None:
        self.k.leave_if(condition, self._fault)

    def varint(self, at: Variable, end: Value) -> Value:
        k = self.k
        self.refuse(at.get() >= end)
        byte, shift = Variable(k.load(at.get(), U8).to(I64)), k.variable(7)
        number = Variable(byte.get() & 127)
        at.set(at.get() + 1)
        with k.loop_while(lambda: byte.get() > 127):
            self.refuse((at.get() >= end) | (shift.get() > 63))
            byte.set(k.load(at.get(), U8).to(I64))
            number.set(number.get() | (byte.get() & 127) << shift.get())
            shift.set(shift.get() + 7)
            at.set(at.get() + 1)
        return number.get()

    def fields(self, start: Value, end: Value) -> Iterator[_Field]:
        k, at = self.k, Variable(start)
        with k.loop_while(lambda: at.get() < end):
            tag, number, size = self.varint(at, end), k.variable(), k.variable()
            wire = tag & 7
            self.refuse(tag < 8)
            with k.when(wire.equals(_SIZED)):
                size.set(self.varint(at, end))
            with k.when(wire.differs(_SIZED)):
                self.refuse(~wire.among(_VARINT, _FIXED64, _FIXED32))
                size.set(wire.equals(_FIXED64).choose(k.constant(8), 4))
                with k.when(wire.equals(_VARINT)):
                    number.set(self.varint(at, end))
                    size.set(k.constant(0))
            first = at.get()
            self.refuse((size.get() < 0) | (size.get() > end - first))
            at.set(first + size.get())
            yield _Field(tag, first, at.get(), number.get())

    def messages(self, field: int, start: Value, end: Value) -> Iterator[_Field]:
        for found in self.fields(start, end):
            with self.k.when(found.has(field)):
                yield found


def _same(k: Kernel, one: Value, two: Value, length: Value) -> Value:
    """Whether two runs of bytes are equal. Their pieces may overlap, but never pass an end."""
    differences = k.variable()

    def compare(at: Value | int, item: Any) -> None:
        differences.set(
            differences.get() | (k.load(one + at, item) ^ k.load(two + at, item)).to(I64)
        )

    with k.when(length >= 8):
        for at in k.steps(length, 8):
            compare(at.at_most(length - 8), I64)
    with k.when((length >= 4) & (length < 8)):
        compare(0, I32)
        compare(length - 4, I32)
    for at in k.range((length < 4).choose(length, 0)):
        compare(at, U8)
    return differences.get().equals(0)


@once
def locate(discover: bool) -> Compiled:
    """Finds each key's value in each record, as an address and an end in `spans[key, record]`.

    `keys` has rows of (address of the name, its length, 1 for a feature or 2 for a feature list).
    With `discover`, it adds the keys that it meets instead, while there is room.
    """

    def find(k: Kernel, keys: Value, known: Value, guess: Value, name: list[Value]) -> Value:
        """The row of `keys` that equals `name`, or -1. Records tend to list keys in one order."""
        found, tried = k.variable(-1), k.variable()
        with k.loop_while(lambda: (found.get() < 0) & (tried.get() < known)):
            key = guess + tried.get()
            key = (key < known).choose(key, key - known)
            address, length, group = k.fields(keys + key * 24, 3)
            with k.when(length.equals(name[1]) & group.equals(name[2])):
                found.set(_same(k, address, name[0], length).choose(key, -1))
            tried.set(tried.get() + 1)
        return found.get()

    def body(k: Kernel, *arguments: Value) -> None:
        data, starts, sizes, count, keys, known, room, spans = arguments
        guess = k.variable()
        for record in k.range(count):
            walk, start = _Walk(k, record), data + k.load(starts + record * 8)
            for group in walk.fields(start, start + k.load(sizes + record * 8)):
                end = (group.has(1) | group.has(2)).choose(group.end, group.start)
                for entry in walk.messages(1, group.start, end):
                    name, length = Variable(entry.start), k.variable()
                    first, last, values = k.variable(), k.variable(), k.variable()
                    for part in walk.fields(entry.start, entry.end):
                        walk.refuse(~(part.has(1) | part.has(2)))
                        with k.when(part.has(1)):
                            name.set(part.start)
                            length.set(part.end - part.start)
                        with k.when(part.has(2)):
                            first.set(part.start)
                            last.set(part.end)
                            values.set(values.get() + 1)
                    walk.refuse(values.get() > 1)  # No writer splits a value in two.
                    row, total = [name.get(), length.get(), group.tag >> 3], k.load(known)
                    key = find(k, keys, total, guess.get(), row)
                    with k.when(key >= 0):
                        guess.set(key + 1)
                        if not discover:
                            k.store(spans + (key * count + record) * 16, first.get())
                            k.store(spans + (key * count + record) * 16 + 8, last.get())
                    if discover:
                        with k.when((key < 0) & (total < room)):
                            for at, value in enumerate(row):
                                k.store(keys + total * 24 + at * 8, value)
                            k.store(known, total + 1)

    return Compiled(body, 8)


def _values(walk: _Walk, found: _Field, total: Variable, out: Value | None, room: Value) -> None:
    """Counts the values of one list, and stores them if there is an `out`."""
    k, kind = walk.k, found.tag >> 3

    def add(size: int, *words: Value) -> None:
        if out is not None:
            walk.refuse(total.get() >= room)
            for at, word in enumerate(words):
                k.store(out + total.get() * size + at * 8, word)
        total.set(total.get() + 1)

    for item in walk.fields(found.start, found.end):
        size = item.end - item.start
        with k.when(kind.equals(BYTES) & item.has(1)):
            add(16, item.start, size)
        with k.when(kind.equals(FLOATS) & (item.has(1) | item.has(1, _FIXED32))):
            walk.refuse((size & 3).differs(0))
            if out is not None:
                walk.refuse(total.get() + (size >> 2) > room)
                k.copy(out + total.get() * 4, item.start, size)
            total.set(total.get() + (size >> 2))
        with k.when(kind.equals(INTEGERS) & item.has(1, _VARINT)):
            add(8, item.number)
        with k.when(kind.equals(INTEGERS) & item.has(1) & (size > 0)):
            at = Variable(item.start)
            if out is not None:
                with k.loop_while(lambda: at.get() < item.end):  # noqa: B023
                    add(8, walk.varint(at, item.end))
            else:  # Each varint ends in a byte below 128.
                walk.refuse(k.load(item.end - 1, U8) < 0)
                for run in k.range(size >> 4):
                    more = (k.load(item.start + run * 16, U8, 16) >> 7).total().to(I64)
                    total.set(total.get() + 16 - more)
                for byte in k.range(size, size & -16):
                    total.set(total.get() + (k.load(item.start + byte, U8) >= 0).to(I64))


@once
def values(store: bool) -> Compiled:
    """Fills `facts[key, fact, record]` from what `locate` found.

    With `store`, it writes the values instead. `outs` then has a row for each key: the address of
    its values and their number, the address of each step's count and their number, its kind, and
    the count that every record must have (or 0). Bytes are stored as an address and a size.
    """

    def body(k: Kernel, *arguments: Value) -> None:
        keys, known, count, spans, outs = arguments
        for key in k.range(known):
            is_list = k.load(keys + key * 24 + 16).equals(2)
            row = k.fields(outs + key * 48, 6) if store else [k.constant(0)] * 6
            out, room, lengths, step_room, known_kind, each = row
            total, all_steps = k.variable(), k.variable()
            for record in k.range(count):
                walk = _Walk(k, record)
                start, end = k.fields(spans + (key * count + record) * 16, 2)
                kind, fewest, most = k.variable(), k.variable(2**62), k.variable()
                before, steps_before, at = total.get(), all_steps.get(), Variable(start)
                with k.loop_while(lambda: at.get() < end):  # noqa: B023
                    first, last = Variable(start), Variable(end)  # A feature is its own one step.
                    with k.when(is_list):
                        walk.refuse(walk.varint(at, end).differs(1 << 3 | _SIZED))
                        size = walk.varint(at, end)
                        walk.refuse((size < 0) | (size > end - at.get()))
                        first.set(at.get())
                        last.set(at.get() + size)
                    at.set(last.get())
                    earlier, own = total.get(), k.variable()
                    for found in walk.fields(first.get(), last.get()):
                        with k.when(found.has(BYTES) | found.has(FLOATS) | found.has(INTEGERS)):
                            walk.refuse(own.get().differs(0) & own.get().differs(found.tag >> 3))
                            own.set(found.tag >> 3)
                            # An empty list may be of any kind, so another kind gets no room.
                            limit = own.get().equals(known_kind).choose(room, total.get())
                            _values(walk, found, total, out if store else None, limit)
                    if not store:
                        grew = total.get() > earlier
                        walk.refuse(grew & (earlier > before) & kind.get().differs(own.get()))
                        kind.set((grew | kind.get().equals(0)).choose(own.get(), kind.get()))
                    held = total.get() - earlier
                    fewest.set(fewest.get().at_most(held))
                    most.set(most.get().at_least(held))
                    if store:
                        with k.when(all_steps.get() < step_room):
                            k.store(lengths + all_steps.get() * 8, held)
                    all_steps.set(all_steps.get() + 1)
                if store:
                    walk.refuse((each > 0) & each.differs(total.get() - before))
                else:
                    counts = [total.get() - before, all_steps.get() - steps_before]
                    for at_fact, fact in enumerate([kind.get(), *counts, fewest.get(), most.get()]):
                        k.store(outs + ((key * FACTS + at_fact) * count + record) * 8, fact)

    return Compiled(body, 5)


@once
def objects() -> Compiled:
    """Fills an object array with a `bytes` for each (address, size). Leaves 1 if memory ran out."""
    make, release = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (ctypes.pythonapi.PyBytes_FromStringAndSize, ctypes.pythonapi.Py_DecRef)
    )

    def body(k: Kernel, spans: Value, count: Value, out: Value) -> None:
        for item in k.range(count):
            made = k.call(make, *k.fields(spans + item * 16, 2))
            k.leave_if(made.equals(0), 1)
            k.call(release, k.load(out + item * 8))
            k.store(out + item * 8, made)

    return Compiled(body, 3, brief=True)  # Python's own functions need the GIL.
