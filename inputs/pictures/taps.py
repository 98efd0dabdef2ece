"""Which pixels each output of a resize takes along one axis, and their weights, as in Pillow.

Weights are 14-bit integers that sum to exactly 1, so all CPUs give the same pixels, and a flat
area stays flat.
"""

import dataclasses

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import F64, I32, I64, Compiled, Kernel, Value, Variable

REACH = {"bilinear": 1, "bicubic": 2}
BITS = 14
_LANES = 8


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
        taps = ((reach + self.resized - 1) // self.resized).at_most(self.length)
        # Going down, taps start at an even row, which may take one more.
        self.taps = (taps + 1).rounded_up(2) if self.down else taps.rounded_up(4)
        self.needed = (self.count * self.length // self.resized + taps + 2).at_most(self.length)
        self.stride = self.count.rounded_up(_LANES) * 4
        self.table_bytes = (self.taps // 2 + 1) * self.stride

    def fill(self, k: Kernel, table: Value, flip: Value | int = 0) -> list[Value]:
        """Writes the table. Gives the start and stop of the pixels that the outputs need."""
        span = k.stack(16)
        sizes = self.length, self.resized, self.first, self.count, self.taps, self.stride
        k.call(_tabulator(self.interpolation), *sizes, flip, -2 if self.down else -1, table, span)
        return k.fields(span, 2)


def _filter(interpolation: str, x: Value) -> Value:
    x = x.at_least(-x)
    if interpolation == "bilinear":
        return (x.like(1) - x).at_least(0)
    near, far = (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return (x < 1).choose(near, (x < 2).choose(far, 0))


@jit.once
def _tabulator(interpolation: str) -> Compiled:
    def body(
        k: Kernel, length: Value, resized: Value, first: Value, count: Value, *rest: Value
    ) -> None:
        taps, stride, flip, alignment, table, span = rest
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
                total.set(total.get() + weight(tap))
            gain, given = centre.like(2**BITS) / total.get(), Variable(start.like(0))
            for pair in k.range(taps // 2):
                halves = []
                for half in range(2):  # Rounding the running sum loses nothing over many taps.
                    running.set(running.get() + weight(pair * 2 + half))
                    rounded = (running.get() * gain + (2**BITS + 0.5)).to(I32) - 2**BITS
                    halves.append(rounded - given.get())
                    given.set(rounded)
                k.store(
                    table + (pair + 1) * stride + column * 4,
                    (halves[0] & 0xFFFF) | (halves[1] << 16),
                )

        for column in k.steps(count, _LANES):
            fill(column)

    return Compiled(body, 10, exact=True)
