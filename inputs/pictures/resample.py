"""Pillow's resize as vector code: a pass across and one down, each rounded to uint8.

Weights are 14-bit integers that sum to exactly 1, so all CPUs give the same pixels, and a flat
area stays flat. Taps go in pairs, because CPUs multiply and add two 16-bit numbers at once.
"""

import dataclasses
import math

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import F64, I16, I32, I64, U8, Kernel, Value, Variable

REACH = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 3}
_BITS = 14
_LANES = 8
ROWS = 4  # The pass across takes so many at once, and reads past the last to do so.
_RUN = 16  # values that the pass down takes as one vector
_RUNS = 2


@dataclasses.dataclass
class Axis:
    """Outputs `first` to `first + count` of `length` pixels that are resized to `resized`.

    Its table has rows of int32, one column an output: first where its taps start, counted from
    the first pixel that is needed, then each pair of weights.
    """

    interpolation: str
    length: Value
    resized: Value
    first: Value
    count: Value
    down: bool

    def __post_init__(self) -> None:
        reach = self.length.at_least(self.resized) * (2 * REACH[self.interpolation])
        taps = ((reach + self.resized - 1) // self.resized).at_most(self.length).at_least(1)
        # Going down, taps start at an even row, which may take one more.
        self.taps = (taps + 1).rounded_up(2) if self.down else taps.rounded_up(4)
        self.needed = (self.count * self.length // self.resized + taps + 2).at_most(self.length)
        self.stride = self.count.rounded_up(_LANES) * 4
        self.table_bytes = (self.taps // 2 + 1) * self.stride

    def fill(self, k: Kernel, table: Value, flip: Value) -> list[Value]:
        """Writes the table. Gives the start and stop of the pixels that the outputs need."""
        span, kind = k.stack(16), self.interpolation
        sizes = self.length, self.resized, self.first, self.count, self.taps, self.stride
        kernel = _nearest_kernel() if kind == "nearest" else _table_kernel(kind)
        k.call(kernel, *sizes, flip, -2 if self.down else -1, table, span)
        return k.fields(span, 2)

    def mirror(self, k: Kernel, table: Value, span: Value) -> None:
        """Makes a table across read its `span` pixels from right to left.

        Taps of no weight may then lie before the first pixel.
        """
        for at in k.steps(self.stride, 4 * _LANES):
            column = table + at
            k.store(column, -k.load(column, I32, _LANES) + (span - self.taps).to(I32))
            for pair in k.range(self.taps // 4):
                places = [column + row * self.stride for row in (pair + 1, self.taps // 2 - pair)]
                pairs = [k.load(place, I32, _LANES) for place in places]
                for place, both in zip(places[::-1], pairs, strict=True):
                    k.store(place, (both << 16) | (both >> 16))


@jit.compiled(10, exact=True)
def _nearest_kernel(k: Kernel, *arguments: Value) -> None:
    """Takes the pixel under each output's centre. A running sum breaks ties as Pillow's does."""
    length, resized, first, count, taps, stride, flip, alignment, table, span = arguments
    scale = length.to(F64, True) / resized.to(F64, True)
    centre = Variable(scale * 0.5)
    for _ in k.range(first):
        centre.add(scale)
    for word in k.range((taps // 2 + 1) * stride // 4):
        k.store(table + word * 4, k.constant(0, I32))
    k.store(span, origin := centre.get().to(I64).at_most(length - 1))
    for output in k.range(count):
        pixel = centre.get().to(I64).at_most(length - 1)
        column = table + flip.differs(0).choose(count - 1 - output, output) * 4
        k.store(column, (offset := (pixel - origin) & alignment).to(I32))
        k.store(column + stride + (pixel - origin - offset) * 2, k.constant(2**_BITS, I16))
        k.store(span + 8, pixel + 1)
        centre.add(scale)


def _lanczos(x: Value) -> Value:
    """sinc(x) * sinc(x / 3), from a series, as libraries differ in the last bits of a sine."""
    square, third = x * x * (math.pi / 3) ** 2, x.like(1)
    for n in range(24, 0, -2):
        third = third * square * (-1 / (n * (n + 1))) + 1
    return third * third * (third * third * square * (-4 / 3) + 1)


def _filter(interpolation: str, x: Value) -> Value:
    x = x.at_least(-x)
    if interpolation == "lanczos":
        return (x < 3).choose(_lanczos(x), 0)
    if interpolation == "bilinear":
        return (x.like(1) - x).at_least(0)
    near, far = (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return (x < 1).choose(near, (x < 2).choose(far, 0))


@jit.compiled(10, exact=True)
def _table_kernel(interpolation: str, k: Kernel, *arguments: Value) -> None:
    length, resized, first, count, taps, stride, flip, alignment, table, span = arguments
    scale = length.to(F64, True) / resized.to(F64, True)
    support = scale.at_least(1) * REACH[interpolation]
    narrowing = scale.like(1) / scale.at_least(1)

    def extent(output: Value) -> tuple[Value, Value, Value]:
        centre = ((output + first.to(I32)).to(F64, True) + 0.5) * scale
        start = (centre - support + 0.5).to(I32).at_least(0)
        return centre, start, (centre + support + 0.5).to(I32).at_most(length.to(I32))

    last = (count - 1).to(I32)
    origin = extent(last.like(0))[1]
    k.store(span, origin.to(I64))
    k.store(span + 8, extent(last)[2].to(I64))

    def fill(column: Value) -> None:
        output = (k.numbers(range(_LANES), I32) + column.to(I32)).at_most(last)
        centre, start, stop = extent(flip.differs(0).choose(-output + last, output))
        offset = (start - origin) & alignment.to(I32)
        k.store(table + column * 4, offset)

        def weight(tap: Value) -> Value:
            pixel = offset + origin + tap.to(I32)
            value = _filter(interpolation, (pixel.to(F64, True) - centre + 0.5) * narrowing)
            return ((pixel >= start) & (pixel < stop)).choose(value, 0)

        total, running = (Variable(centre.like(0)) for _ in range(2))
        for tap in k.range(taps):
            total.add(weight(tap))
        gain, given = centre.like(2**_BITS) / total.get(), Variable(start.like(0))
        for pair in k.range(taps // 2):
            halves = []
            for half in range(2):  # Rounding the running sum loses nothing over many taps.
                running.add(weight(pair * 2 + half))
                rounded = (running.get() * gain + (2**_BITS + 0.5)).to(I32) - 2**_BITS
                halves.append(rounded - given.get())
                given.set(rounded)
            both = (halves[0] & 0xFFFF) | (halves[1] << 16)
            k.store(table + (pair + 1) * stride + column * 4, both)

    for column in k.steps(count, _LANES):
        fill(column)


def _pair_products(pixels: Value, weights: Value) -> Value:
    """Each int32 lane holds two int16. Gives the sum of their products, lane by lane."""
    lanes = 2 * weights.lanes
    products = pixels.view(I16, lanes).to(I32, True) * weights.view(I16, lanes).to(I32, True)
    return products.pick(range(0, lanes, 2)) + products.pick(range(1, lanes, 2))


def _level(total: Variable, clip: bool) -> Value:
    level = total.get().shift_signed(_BITS)
    return level.at_least(0).at_most(255) if clip else level


def _middle_stride(width: Value, channels: int) -> Value:
    """Bytes from one pair of rows to the next, between the passes."""
    return ((width + 4) * channels + _RUN * _RUNS).rounded_up(_RUN) * 4


@jit.compiled(8)
def _across(channels: int, clip: bool, k: Kernel, *arguments: Value) -> None:
    """`middle` gets interleaved pairs of int16 rows. Reads up to `taps` + 4 pixels past a row."""
    pixels, stride, rows, table, table_stride, taps, width, middle = arguments
    slots = -(-channels // 4) * 4
    group = 4 if slots == 4 else 1  # outputs a vector
    size, lanes = 4 * slots, group * slots

    def spread(loaded: Value, pair: int) -> Value:
        picks = []
        for output, slot in (divmod(lane, slots) for lane in range(lanes)):
            at = output * size + 2 * pair * channels + slot
            picks += [at, loaded.lanes, at + channels, loaded.lanes]
        return loaded.pick(picks, loaded.like(0))

    kept = [lane for lane in range(lanes) if lane % slots < channels]
    outputs = [lane // slots for lane in range(lanes)]
    for y in k.steps(rows, ROWS):
        for x in k.steps(width, group):
            column = table + x * 4
            starts = [k.load(column + 4 * at, I32).to(I64, True) * channels for at in range(group)]
            totals = [Variable(k.constant(2 ** (_BITS - 1), I32, lanes)) for _ in range(ROWS)]
            for tap in k.steps(taps, 4):
                weights = [
                    k.load(column + (tap // 2 + 1 + pair) * table_stride, I32, group).pick(outputs)
                    for pair in range(2)
                ]
                for row, total in enumerate(totals):
                    line = pixels + (y + row) * stride + tap * channels
                    loaded = jit.join([k.load(line + start, U8, size) for start in starts])
                    for pair in range(2):
                        total.add(_pair_products(spread(loaded, pair), weights[pair]))
            for row in range(0, ROWS, 2):
                interleaved = _level(totals[row], clip) | (_level(totals[row + 1], clip) << 16)
                at = middle + (y + row) // 2 * _middle_stride(width, channels) + x * (4 * channels)
                k.store(at, interleaved.pick(kept + kept[-1:] * (lanes - len(kept))))


def _store_part(k: Kernel, target: Value, levels: Value, room: Value) -> None:
    """Stores a vector of bytes, or as many of them as there is `room` for."""
    with k.when(room >= levels.lanes):
        k.store(target, levels)
    with k.when(room < levels.lanes):
        k.store(spare := k.stack(levels.lanes), levels)
        k.copy(target, spare, room)


@jit.compiled(9)
def _down(clip: bool, k: Kernel, *arguments: Value) -> None:
    """`target` gets rows of `values` uint8, `step` bytes apart."""
    middle, stride, table, table_stride, taps, height, values, target, step = arguments
    for y in k.range(height):
        column = table + y * 4
        first = middle + k.load(column, I32).to(I64) // 2 * stride
        for x in k.steps(values, _RUN * _RUNS):
            totals = [Variable(k.constant(2 ** (_BITS - 1), I32, _RUN)) for _ in range(_RUNS)]
            for pair in k.range(taps // 2):
                weights = jit.repeat([k.load(column + (pair + 1) * table_stride, I32)], _RUN)
                for run, total in enumerate(totals):
                    pixels = k.load(first + pair * stride + (x + run * _RUN) * 4, I32, _RUN)
                    total.add(_pair_products(pixels, weights))
            levels = jit.join([_level(total, clip) for total in totals])
            _store_part(k, target + y * step + x, levels.to(U8), values - x)


def _interleave(
    k: Kernel, pixels: Value, stride: Value, rows: Value, values: Value, middle: Value, step: Value
) -> None:
    for y in k.steps(rows, 2):
        for x in k.steps(values, _RUN):
            even, odd = (
                k.load(pixels + (y + row) * stride + x, U8, _RUN).to(I32) for row in (0, 1)
            )
            k.store(middle + y // 2 * step + x * 4, even | (odd << 16))


def _deinterleave(
    k: Kernel, middle: Value, step: Value, rows: Value, values: Value, target: Value, stride: Value
) -> None:
    for y in k.range(rows):
        for x in k.steps(values, _RUN):
            pairs = k.load(middle + y // 2 * step + x * 4, I32, _RUN)
            levels = (pairs >> ((y & 1) * 16).to(I32)).to(U8)
            _store_part(k, target + y * stride + x, levels, values - x)


@dataclasses.dataclass
class Resampler:
    """Emits the code that resizes to one window."""

    rows: Axis
    columns: Axis
    channels: int

    def __post_init__(self) -> None:
        rows, columns = self.rows, self.columns
        self._clip = rows.interpolation in ("bicubic", "lanczos")
        # The order shows only where a pass clips. This is how Pillow 13 picks it.
        loss = rows.length - rows.resized
        self._down_first = (loss > 0) & (loss > (columns.length - columns.resized) * 2) & self._clip
        self.spare_bytes = (columns.taps + 8) * self.channels + 64
        width = self._down_first.choose(columns.needed.at_least(columns.count), columns.count)
        self._step = _middle_stride(width, self.channels)
        # Room for the two tables, the interleaved rows, and the image between the passes.
        self.room = [
            rows.table_bytes,
            columns.table_bytes,
            (rows.needed + rows.taps + ROWS) // 2 * self._step,
            self._down_first.choose((rows.count + ROWS) * width * self.channels, 0),
        ]

    def run(self, k: Kernel, source: list[Value], room: list[Value], target: list[Value]) -> None:
        """`source` is (pixels, stride, height, width) of what `Axis.fill` asked for.

        `target` is (pixels, stride). Nothing beside the window is written there.
        """
        (pixels, stride, height, width), (row_table, column_table, middle, between) = source, room
        rows, columns, channels = self.rows, self.columns, self.channels
        values, step = columns.count * channels, _middle_stride(columns.count, channels)

        def across(pixels: Value, stride: Value, height: Value) -> None:
            table = column_table, columns.stride, columns.taps
            k.call(
                _across(channels, self._clip), pixels, stride, height, *table, columns.count, middle
            )

        def down(step: Value, values: Value, target: list[Value]) -> None:
            table = row_table, rows.stride, rows.taps
            k.call(_down(self._clip), middle, step, *table, rows.count, values, *target)

        with k.when(~self._down_first):
            across(pixels, stride, height)
            down(step, values, target)
        if self._clip:
            with k.when(self._down_first):
                _interleave(k, pixels, stride, height, width * channels, middle, self._step)
                down(self._step, width * channels, [between, width * channels])
                across(between, width * channels, rows.count)
                _deinterleave(k, middle, step, rows.count, values, *target)
