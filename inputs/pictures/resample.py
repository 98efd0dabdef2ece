"""Pillow's antialiased resize as vector code: a pass across and one down, each rounded to uint8.

Taps go in pairs, because CPUs multiply and add two 16-bit numbers at once.
"""

import dataclasses

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import I16, I32, I64, U8, Compiled, Kernel, Value, Variable
from towerfeed.inputs.pictures.taps import BITS, Axis

ROWS = 4  # The pass across takes so many at once, and reads past the last to do so.
_RUN = 16  # values that the pass down takes as one vector
_RUNS = 2


def _pair_products(pixels: Value, weights: Value) -> Value:
    """Each int32 lane holds two int16. Gives the sum of their products, lane by lane."""
    lanes = 2 * weights.lanes
    products = pixels.view(I16, lanes).to(I32, True) * weights.view(I16, lanes).to(I32, True)
    return products.pick(range(0, lanes, 2)) + products.pick(range(1, lanes, 2))


def _level(total: Variable, clip: bool) -> Value:
    level = total.get().shift_signed(BITS)
    return level.at_least(0).at_most(255) if clip else level


def _middle_stride(width: Value, channels: int) -> Value:
    """Bytes from one pair of rows to the next, between the passes."""
    return ((width + 4) * channels + _RUN * _RUNS).rounded_up(_RUN) * 4


@jit.once
def _across(channels: int, clip: bool) -> Compiled:
    """(pixels, stride, rows, table, table stride, taps, width, middle).

    `middle` gets pairs of rows, woven as int16. It reads up to `taps` + 4 pixels past a row's end.
    """
    slots = -(-channels // 4) * 4
    group = 4 if slots == 4 else 1  # outputs a vector
    size, lanes = 4 * slots, group * slots

    def spread(loaded: Value, pair: int) -> Value:
        picks = []
        for output, slot in (divmod(lane, slots) for lane in range(lanes)):
            at = output * size + 2 * pair * channels + slot
            picks += [at, loaded.lanes, at + channels, loaded.lanes]
        return loaded.pick(picks, loaded.like(0))

    def body(
        k: Kernel, pixels: Value, stride: Value, rows: Value, table: Value, *rest: Value
    ) -> None:
        table_stride, taps, width, middle = rest
        kept = [lane for lane in range(lanes) if lane % slots < channels]
        for y in k.steps(rows, ROWS):
            for x in k.steps(width, group):
                column = table + x * 4
                starts = [k.load(column + 4 * at, I32).to(I64) * channels for at in range(group)]
                totals = [Variable(k.constant(2 ** (BITS - 1), I32, lanes)) for _ in range(ROWS)]
                for tap in k.steps(taps, 4):
                    weights = [
                        k.load(column + (tap // 2 + 1 + pair) * table_stride, I32, group).pick(
                            [lane // slots for lane in range(lanes)]
                        )
                        for pair in range(2)
                    ]
                    for row, total in enumerate(totals):
                        line = pixels + (y + row) * stride + tap * channels
                        loaded = jit.join([k.load(line + start, U8, size) for start in starts])
                        for pair in range(2):
                            products = _pair_products(spread(loaded, pair), weights[pair])
                            total.set(total.get() + products)
                for row in range(0, ROWS, 2):
                    woven = _level(totals[row], clip) | (_level(totals[row + 1], clip) << 16)
                    at = (
                        middle
                        + (y + row) // 2 * _middle_stride(width, channels)
                        + x * (4 * channels)
                    )
                    k.store(at, woven.pick(kept + kept[-1:] * (lanes - len(kept))))

    return Compiled(body, 8)


@jit.once
def _down(clip: bool) -> Compiled:
    """(middle, stride, table, table stride, taps, height, values a row, target).

    `target` gets rows of uint8, end to end, and up to 32 bytes more.
    """

    def body(k: Kernel, middle: Value, stride: Value, table: Value, *rest: Value) -> None:
        table_stride, taps, height, values, target = rest
        for y in k.range(height):
            column = table + y * 4
            first = middle + k.load(column, I32).to(I64) // 2 * stride
            for x in k.steps(values, _RUN * _RUNS):
                totals = [Variable(k.constant(2 ** (BITS - 1), I32, _RUN)) for _ in range(_RUNS)]
                for pair in k.range(taps // 2):
                    weights = jit.repeat([k.load(column + (pair + 1) * table_stride, I32)], _RUN)
                    for run, total in enumerate(totals):
                        pixels = k.load(first + pair * stride + (x + run * _RUN) * 4, I32, _RUN)
                        total.set(total.get() + _pair_products(pixels, weights))
                levels = jit.join([_level(total, clip) for total in totals])
                k.store(target + y * values + x, levels.to(U8))

    return Compiled(body, 8)


def _weave(
    k: Kernel, pixels: Value, stride: Value, rows: Value, values: Value, middle: Value, step: Value
) -> None:
    for y in k.steps(rows, 2):
        for x in k.steps(values, _RUN):
            even, odd = (
                k.load(pixels + (y + row) * stride + x, U8, _RUN).to(I32) for row in (0, 1)
            )
            k.store(middle + y // 2 * step + x * 4, even | (odd << 16))


def _unweave(
    k: Kernel, middle: Value, step: Value, rows: Value, values: Value, target: Value
) -> None:
    for y in k.range(rows):
        for x in k.steps(values, _RUN):
            pairs = k.load(middle + y // 2 * step + x * 4, I32, _RUN)
            k.store(target + y * values + x, (pairs >> ((y & 1) * 16).to(I32)).to(U8))


@dataclasses.dataclass
class Resize:
    """Emits the code that resizes to one window."""

    rows: Axis
    columns: Axis
    channels: int

    def __post_init__(self) -> None:
        rows, columns = self.rows, self.columns
        self._clip = rows.interpolation == "bicubic"
        # The order shows only where a pass clips. This is how Pillow 13 picks it.
        loss = rows.length - rows.resized
        self._down_first = (loss > 0) & (loss > (columns.length - columns.resized) * 2) & self._clip
        self.spare_bytes = (columns.taps + 8) * self.channels + 64
        width = self._down_first.choose(columns.needed.at_least(columns.count), columns.count)
        self._step = _middle_stride(width, self.channels)
        # Room for the two tables, the woven rows, and the image between the passes.
        self.room = [
            rows.table_bytes,
            columns.table_bytes,
            (rows.needed + rows.taps + ROWS) // 2 * self._step,
            self._down_first.choose((rows.count + ROWS) * width * self.channels, 0),
        ]

    def run(self, k: Kernel, source: list[Value], room: list[Value], target: Value) -> None:
        """`source` is (pixels, stride, height, width) of what `Axis.fill` asked for."""
        (pixels, stride, height, width), (row_table, column_table, middle, between) = source, room
        rows, columns, channels = self.rows, self.columns, self.channels
        values, step = columns.count * channels, _middle_stride(columns.count, channels)

        def across(pixels: Value, stride: Value, height: Value) -> None:
            table = column_table, columns.stride, columns.taps
            k.call(
                _across(channels, self._clip), pixels, stride, height, *table, columns.count, middle
            )

        def down(step: Value, values: Value, target: Value) -> None:
            table = row_table, rows.stride, rows.taps
            k.call(_down(self._clip), middle, step, *table, rows.count, values, target)

        with k.when(~self._down_first):
            across(pixels, stride, height)
            down(step, values, target)
        if self._clip:
            with k.when(self._down_first):
                _weave(k, pixels, stride, height, width * channels, middle, self._step)
                down(self._step, width * channels, between)
                across(between, width * channels, rows.count)
                _unweave(k, middle, step, rows.count, values, target)
