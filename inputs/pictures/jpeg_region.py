"""Decodes as little of a JPEG as a region needs, to exactly the pixels of a whole decode.

Rows below the region are never decoded. Blocks above and beside it are only Huffman-decoded, as
nothing else says where the next one starts. Restart markers do say so: then the segments under
the region are joined into a small JPEG, and only that is decoded.
"""

from llvmlite import ir

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import I64, U8, Compiled, Kernel, Value, Variable
from towerfeed.inputs.pictures import libjpeg
from towerfeed.inputs.pictures.jpeg_header import Header

_RST0, _EOI = 0xD0, 0xD9
_LANES = 64
# Subsampled colour is interpolated from its neighbours, which lie up to 2 pixels away.
_MARGIN = 2


def _blocks(pixels: Value, block: Value) -> Value:
    return (pixels + block - 1) // block


def _segments(header: Header) -> Value:
    rows = _blocks(header.height, header.block_height)
    blocks = rows * _blocks(header.width, header.block_width)
    return (header.interval > 0).choose(_blocks(blocks, header.interval.at_least(1)), 1)


def work_bytes(header: Header, length: Value) -> Value:
    """The room that `decoder` needs besides the pixels."""
    return (_segments(header) + 1) * 8 + (header.interval > 0).choose(length, 0)


def _find_segments(k: Kernel, scan: Value, end: Value, count: Value, starts: Value) -> None:
    """Gives 1 if the scan has `count` segments in order, and then the image ends.

    So a cut file is refused wherever the crop lies. `starts` gets the address of each segment,
    and of the byte after the last marker.
    """
    at, found = Variable(scan), k.variable()
    k.store(starts, scan)

    def marker(address: Value) -> None:
        code, number = k.load(address + 1, U8).to(I64), found.get() + 1
        k.store(starts + number * 8, address + 2)
        k.leave_if(number.equals(count), code.equals(_EOI).to(I64))
        k.leave_if(code.differs((found.get() & 7) + _RST0))
        found.set(number)

    def markers(lanes: int) -> Value:
        return k.load(at.get(), U8, lanes).equals(0xFF) & k.load(at.get() + 1, U8, lanes).differs(0)

    with k.loop_while(lambda: at.get() + _LANES < end):
        bits = Variable(markers(_LANES).view(ir.IntType(_LANES)))
        with k.loop_while(lambda: bits.get().differs(0)):
            marker(at.get() + bits.get().trailing_zeros())
            bits.set(bits.get() & (bits.get() - 1))
        at.set(at.get() + _LANES)
    with k.loop_while(lambda: at.get() + 1 < end):
        with k.when(markers(0)):
            marker(at.get())
        at.set(at.get() + 1)


def _cover(
    start: Value, stop: Value, block: Value, unit: Value, side: Value
) -> tuple[Value, Value]:
    """The whole units that hold a span and its margin, as pixels within `side`."""
    margin = (block > 8).to(I64) * _MARGIN
    # In a sliver of up to 4 pixels, libjpeg would not interpolate colour.
    first = (start - margin).at_most(side - 5).at_least(0) // unit * unit
    return first, (_blocks(stop + margin, unit) * unit).at_most(side)


def _join(
    k: Kernel, data: Value, header: Header, starts: Value, box: list[Value], target: Value
) -> Value:
    """Writes the JPEG of a box of whole segments, and gives its length."""
    top, bottom, left, right = box
    unit = header.block_width * header.interval
    across, taken = _blocks(header.width, unit), _blocks(right - left, unit)
    k.copy(target, data, header.scan_at)
    for at, digits in enumerate(
        [(bottom - top) >> 8, bottom - top, (right - left) >> 8, right - left]
    ):
        k.store(target + header.size_at + at, digits.to(U8))
    end, number = Variable(target + header.scan_at), k.variable()
    for row in k.range(_blocks(bottom, header.block_height), top // header.block_height):
        run = starts + (row * across + left // unit) * 8
        start, size = k.load(run), k.load(run + taken * 8) - k.load(run)
        k.copy(end.get(), start, size)
        for segment in k.range(taken):
            code = end.get() + (k.load(run + segment * 8 + 8) - start) - 1
            k.store(code, (((number.get() + segment) & 7) + _RST0).to(U8))
        number.set(number.get() + taken)
        end.set(end.get() + size)
    k.store(end.get() - 1, k.constant(_EOI, U8))
    return end.get() - target


@jit.once
def decoder() -> Compiled | None:
    """A kernel that decodes a region of a stored JPEG, or None without libjpeg-turbo.

    It takes (data, length, header, top, bottom, left, right, channels, work, target, stride).
    `target` has room for the whole image. It gives the address of the region's first pixel, or 0.
    """
    decode = libjpeg.decoder()

    def body(k: Kernel, data: Value, length: Value, header_at: Value, *arguments: Value) -> None:
        assert decode is not None
        top, bottom, left, right, channels, work, target, stride = arguments
        header = Header.at(k, header_at)
        block_height, block_width = header.block_height, header.block_width

        def finish(file: Value, size: Value, held: list[Value], cut: list[Value]) -> None:
            """`file` holds a box of the image. Decodes from the row and in the columns of `cut`."""
            (y, y_stop, x, x_stop), (first_row, first, last) = held, cut
            part = first_row - y, first - x, bottom - first_row, last - first
            done = k.call(
                decode, file, size, y_stop - y, x_stop - x, *part, channels, target, stride
            )
            corner = target + (top - first_row) * stride + (left - first) * channels
            k.leave(done.equals(1).choose(corner, 0))

        zero = k.constant(0)
        everything = [zero, header.height, zero, header.width]
        with k.when(header.one_scan.equals(0)):  # Its blocks may be smoothed with their neighbours.
            finish(data, length, everything, [zero, zero, header.width])

        count = _segments(header)
        whole = k.call(
            Compiled(_find_segments, 4), data + header.scan_at, data + length, count, work
        )
        k.leave_if(whole.equals(0))
        cut = [top, *_cover(left, right, block_width, block_width, header.width)]
        aligned = (_blocks(header.width, block_width) % header.interval.at_least(1)).equals(0)
        with k.when((header.interval > 0) & aligned):
            box = [
                *_cover(top, bottom, block_height, block_height, header.height),
                *_cover(left, right, block_width, block_width * header.interval, header.width),
            ]
            joined = work + (count + 1) * 8
            finish(joined, _join(k, data, header, work, box, joined), box, cut)
        finish(data, length, everything, cut)

    return decode and Compiled(body, 11)
