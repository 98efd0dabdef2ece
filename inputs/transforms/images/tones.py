"""Kernels that change each pixel by itself, in place, to the levels that Pillow gives.

Each is `(channels, k, pixels, height, width, terms, scratch)`, where `terms` is the address of
its parameters.
"""

from collections.abc import Iterator

from towerfeed.inputs.native.jit import F32, F64, I32, I64, U8, Kernel, Value, Variable, join

LANES = 16


def _pieces(k: Kernel, start: Value, size: Value, step: int, write: bool = True) -> Iterator[Value]:
    """The addresses of `step` bytes at a time. A short last piece is a copy, filled with zeros."""
    spare = k.stack(step)
    k.store(spare, k.constant(0, U8, step))
    for at in k.steps(size, step):
        short = size - at < step
        with k.when(short):
            k.copy(spare, start + at, size - at)
        yield short.choose(spare, start + at)
        if write:
            with k.when(short):
                k.copy(start + at, spare, size - at)


def _planes(k: Kernel, at: Value, channels: int = 3) -> list[Value]:
    loaded = k.load(at, U8, LANES * channels)
    return [loaded.pick(range(c, LANES * channels, channels)).to(I32) for c in range(channels)]


def _store_planes(k: Kernel, at: Value, planes: list[Value]) -> None:
    order = [plane * LANES + pixel for pixel in range(LANES) for plane in range(3)]
    k.store(at, join([plane.to(U8) for plane in (*planes, planes[2])]).pick(order))


def _grey(planes: list[Value]) -> Value:
    if len(planes) == 1:
        return planes[0]
    return (planes[0] * 19595 + planes[1] * 38470 + planes[2] * 7471 + 0x8000) >> 16


def floats(value: Value) -> Value:
    return value.to(I32).to(F32, True)


def clipped(value: Value) -> Value:
    return value.at_least(0).at_most(255).to(I32)


def blend(base: Value, pixels: Value, factor: Value) -> Value:
    return clipped((pixels - base) * factor + base)


def _blend_with_level(k: Kernel, pixels: Value, size: Value, level: Value, terms: Value) -> None:
    factor = k.load(terms, F64).to(F32)
    for at in _pieces(k, pixels, size, 2 * LANES):
        values = floats(k.load(at, U8, 2 * LANES))
        k.store(at, blend(values.like(level), values, factor).to(U8))


def brightness(
    c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, _: Value
) -> None:
    _blend_with_level(k, pixels, h * w * c, k.constant(0, F32), terms)


def contrast(c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, _: Value) -> None:
    total = Variable(k.constant(0, I64, LANES))
    for at in _pieces(k, pixels, h * w * c, LANES * c, write=False):
        total.set(total.get() + _grey(_planes(k, at, c)).to(I64))
    mean = (total.get().total() * 2 + h * w) // (h * w * 2)
    _blend_with_level(k, pixels, h * w * c, floats(mean), terms)


def saturation(
    c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, _: Value
) -> None:
    factor = k.load(terms, F64).to(F32)
    for at in _pieces(k, pixels, h * w * c, LANES * c) if c == 3 else ():
        planes = _planes(k, at)
        grey = floats(_grey(planes))
        _store_planes(k, at, [blend(grey, floats(plane), factor) for plane in planes])


def hue(c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, _: Value) -> None:
    """Goes through 8-bit HSV. One level of hue is six of a channel, so precisions are Pillow's."""
    shift = k.load(terms).to(I32)
    for at in _pieces(k, pixels, h * w * c, LANES * c) if c == 3 else ():
        red, green, blue = map(floats, _planes(k, at))
        top = red.at_least(green).at_least(blue)
        span = top - red.at_most(green).at_most(blue)
        reddest, greenest = red.equals(top), green.equals(top)
        ahead = reddest.choose(blue, greenest.choose(red, green))
        behind = reddest.choose(green, greenest.choose(blue, red))
        ahead, behind = (((top - plane) / span.at_least(1)).to(F64) for plane in (ahead, behind))
        sector = reddest.choose(top.like(0), greenest.choose(top.like(2), 4)).to(F64)
        turn = (sector + ahead - behind).to(F32).to(F64) / 6 + 1
        turn = (turn < 1).choose(turn, turn - 1).to(F32)
        sixths = (((turn.to(F64) * 255).to(I32) + shift) & 255) * 6
        depth = floats(((span / top.at_least(1)).to(F64) * 255).to(I32)) * top * (1 / 255)
        planes = []
        for start in (5, 3, 1):  # Each channel is a trapezoid of the hue.
            place = sixths + start * 255
            place = (place < 6 * 255).choose(place, place - 6 * 255)
            dip = floats(place.at_most(-place + 4 * 255).at_most(255).at_least(0))
            planes.append((top - depth * dip * (1 / 255) + 0.5).to(I32))
        _store_planes(k, at, planes)


def posterize(c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, _: Value) -> None:
    kept = (k.constant(0xFF00) >> k.load(terms)).to(U8)
    for at in _pieces(k, pixels, h * w * c, 4 * LANES):
        k.store(at, k.load(at, U8, 4 * LANES) & kept)


def solarize(c: int, k: Kernel, pixels: Value, h: Value, w: Value, terms: Value, _: Value) -> None:
    first = (k.load(terms) ^ 128).to(U8)  # Comparisons are signed.
    for at in _pieces(k, pixels, h * w * c, 4 * LANES):
        values = k.load(at, U8, 4 * LANES)
        k.store(at, ((values ^ 128) < first).choose(values, ~values))


def _by_histogram(
    c: int, k: Kernel, pixels: Value, count: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Gives each channel's (counts, lowest level, highest, table to change), then applies those."""
    counts, tables = k.stack(c * 256 * 8), k.stack(c * 256)
    for level in k.range(c * 256):
        k.store(counts + level * 8, k.constant(0))
        k.store(tables + level, level.to(U8))

    def levels(pixel: Value) -> list[Value]:
        return [k.load(pixels + pixel * c + plane, U8).to(I64) + plane * 256 for plane in range(c)]

    for pixel in k.range(count):
        for level in levels(pixel):
            k.store(counts + level * 8, k.load(counts + level * 8) + 1)
    for channel in k.range(c):
        low, high = k.variable(255), k.variable(0)
        for level in k.range(256):
            with k.when(k.load(counts + (channel * 256 + level) * 8) > 0):
                low.set(low.get().at_most(level))
                high.set(level)
        with k.when(low.get() < high.get()):
            yield counts + channel * 256 * 8, low.get(), high.get(), tables + channel * 256
    for pixel in k.range(count):
        for plane, level in enumerate(levels(pixel)):
            k.store(pixels + pixel * c + plane, k.load(tables + level, U8))


def autocontrast(c: int, k: Kernel, pixels: Value, h: Value, w: Value, *_: Value) -> None:
    for _counts, low, high, table in _by_histogram(c, k, pixels, h * w):
        gain = k.constant(255, F64) / (high - low).to(F64)
        for level in k.range(256):
            k.store(table + level, clipped(level.to(F64) * gain - low.to(F64) * gain).to(U8))


def equalize(c: int, k: Kernel, pixels: Value, h: Value, w: Value, *_: Value) -> None:
    for counts, _low, high, table in _by_histogram(c, k, pixels, h * w):
        step = (h * w - k.load(counts + high * 8)) // 255
        with k.when(step > 0):
            below = Variable(step // 2)
            for level in k.range(256):
                k.store(table + level, (below.get() // step).at_most(255).to(U8))
                below.set(below.get() + k.load(counts + level * 8))
