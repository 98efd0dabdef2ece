"""The native loops behind batch.py: for each row, from its file or array to its output.

A row comes as 6 int64: its address, its length in bytes (or ARRAY), an array's height, width and
bytes from row to row, and a place for its outcome. A run of files may instead come as the
address of an object array, which takes Python no time for each row. Work is done in scratch
memory, in the cache.
"""

import numpy as np

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import I64, U8, Compiled, Kernel, Value, Variable
from towerfeed.inputs.pictures import jpeg_header, jpeg_region, levels, resample, taps
from towerfeed.inputs.pictures.jpeg_header import HEADER_BYTES, Header

ARRAY = -1
FIELDS = 6
# What became of a row. A larger number is the bytes of scratch that it needs.
DONE, NOT_COVERED, BAD_BOX, BAD_WINDOW = range(4)
_LONGEST = 2**30
# In CPython an object's id is its address. These are the distances to the fields of a bytes object.
_TYPE, _LENGTH, DATA = object.__basicsize__ - 8, object.__basicsize__, bytes.__basicsize__ - 1


def _image(k: Kernel, table: Value, objects: Value, row: Value) -> list[Value]:
    """A row's first 5 fields. Among `objects`, what is not bytes counts as an empty file."""
    fields = [Variable(field) for field in k.fields(table + row * (8 * FIELDS), FIELDS - 1)]
    with k.when(objects.differs(0)):
        item = k.load(objects + row * 8)
        with k.when(k.load(item + _TYPE).equals(id(bytes))):
            fields[0].set(item + DATA)
            fields[1].set(k.load(item + _LENGTH))
    return [field.get() for field in fields]


@jit.once
def measurer() -> Compiled:
    """(table, objects, count, sizes): writes upright sizes, or 0. Gives how many it missed."""

    def body(k: Kernel, table: Value, objects: Value, count: Value, sizes: Value) -> None:
        header, missed = k.stack(HEADER_BYTES), k.variable()
        for row in k.range(count):
            data, length, *size, _ = _image(k, table, objects, row)
            covered = k.call(jpeg_header.reader(), data, length, header).equals(1)
            for at, side in enumerate(Header.at(k, header).upright()):
                k.store(sizes + row * 16 + 8 * at, covered.choose(side, size[at]))
            missed.set(missed.get() + (~covered & length.differs(ARRAY)).to(I64))
        k.leave(missed.get())

    return Compiled(body, 4, brief=True)


def _copy_rows(
    k: Kernel, target: Value, stride: Value, origin: Value, step: Value, rows: Value, size: Value
) -> None:
    for y in k.range(rows):
        k.copy(target + y * stride, origin + y * step, size)


def _decode_upright(
    k: Kernel, file: list[Value], box: list[Value], channels: int, room: list[Value]
) -> tuple[Value, Value]:
    """Decodes a box of the upright image. Gives its first pixel and its stride."""
    (data, length, header_at), (work, stored, turned) = file, room
    header, decoder = Header.at(k, header_at), jpeg_region.decoder()
    assert decoder is not None
    top, bottom, left, right = box
    swap = header.orientation >= 5
    mirrors = header.orientation.among(3, 4, 6, 7), header.orientation.among(2, 3, 7, 8)
    spans = (top, bottom), (left, right)
    stride = _stored_stride(header, channels)
    region, steps, corner = [], [], k.constant(0)
    for axis, (side, step) in enumerate(
        [(header.height, stride), (header.width, stride.like(channels))]
    ):
        start, stop = (swap.choose(spans[1 - axis][end], spans[axis][end]) for end in range(2))
        region += [
            mirrors[axis].choose(side - stop, start),
            mirrors[axis].choose(side - start, stop),
        ]
        steps.append(mirrors[axis].choose(-step, step))
        corner += mirrors[axis].choose((stop - start - 1) * step, 0)
    # Into aligned rows, libjpeg-turbo would write past the cache.
    first = k.call(decoder, data, length, header_at, *region, channels, work, stored + 8, stride)
    k.leave_if(first.equals(0), NOT_COVERED)
    is_turned, turned_stride = header.orientation.differs(1), (right - left) * channels
    with k.when(is_turned):
        down, along = swap.choose(steps[1], steps[0]), swap.choose(steps[0], steps[1])
        for y in k.range(bottom - top):
            for x in k.range(right - left):
                pixel = k.load(first + corner + y * down + x * along, U8, 4)
                k.store(turned + y * turned_stride + x * channels, pixel)
    return is_turned.choose(turned, first), is_turned.choose(turned_stride, stride)


def _stored_stride(header: Header, channels: int) -> Value:
    return (header.width * channels).rounded_up(32)


@jit.once
def _window(channels: int, interpolation: str, files: bool) -> Compiled:
    """Leaves one row's window at the start of the scratch, as uint8 HWC."""

    def body(k: Kernel, data: Value, length: Value, *arguments: Value) -> None:
        array_height, array_width, array_stride, geometry = arguments[:4]
        out_height, out_width, scratch, scratch_bytes = arguments[4:]
        top, left, height, width, tall, wide, window_top, window_left, flip = k.fields(geometry, 9)
        for start, count, side in ((window_top, out_height, tall), (window_left, out_width, wide)):
            k.leave_if(
                (start < 0) | (side < 1) | (side > _LONGEST) | (start > side - count), BAD_WINDOW
            )
        is_file, header_at = length.differs(ARRAY), k.stack(HEADER_BYTES)
        sides = [Variable(array_height), Variable(array_width)]
        work_bytes, stored_bytes = k.variable(), k.variable()
        with k.when(is_file):
            if files:
                k.leave_if(
                    k.call(jpeg_header.reader(), data, length, header_at).equals(0), NOT_COVERED
                )
                header = Header.at(k, header_at)
                k.leave_if(header.components > channels, NOT_COVERED)
                for variable, side in zip(sides, header.upright(), strict=True):
                    variable.set(side)
                work_bytes.set(jpeg_region.work_bytes(header, length))
                stored_bytes.set((header.height + resample.ROWS) * _stored_stride(header, channels))
            else:
                k.leave(NOT_COVERED)
        for start, count, side in ((top, height, sides[0].get()), (left, width, sides[1].get())):
            k.leave_if(
                (start < 0) | (count < 1) | (count > _LONGEST) | (start > side - count), BAD_BOX
            )

        rows = taps.Axis(interpolation, height, tall, window_top, out_height, down=True)
        columns = taps.Axis(interpolation, width, wide, window_left, out_width, down=False)
        resize, values = resample.Resize(rows, columns, channels), out_width * channels
        staged_bytes = (rows.needed + resample.ROWS) * columns.needed * channels
        places = [scratch]
        for size in (
            out_height * values,
            *resize.room,
            staged_bytes,
            work_bytes.get(),
            stored_bytes.get(),
        ):
            # Vectors read and write past the ends.
            places.append((places[-1] + size + resize.spare_bytes).rounded_up(jit.CACHE_LINE))
        window, *room, staged, work, stored, end = places
        k.leave_if(end - scratch > scratch_bytes, end - scratch + jit.CACHE_LINE)

        y, y_stop = rows.fill(k, room[0])
        x, x_stop = columns.fill(k, room[1], flip)
        pixels, stride = Variable(staged), Variable((x_stop - x) * channels)
        with k.when(~is_file):  # A copy, since vectors would read past the array.
            corner = data + (top + y) * array_stride + (left + x) * channels
            _copy_rows(k, staged, stride.get(), corner, array_stride, y_stop - y, stride.get())
        if files:
            with k.when(is_file):
                box = [top + y, top + y_stop, left + x, left + x_stop]
                found = _decode_upright(
                    k, [data, length, header_at], box, channels, [work, stored, staged]
                )
                pixels.set(found[0])
                stride.set(found[1])

        with k.when(height.equals(tall) & width.equals(wide) & flip.equals(0)):
            corner = pixels.get() + (window_top - y) * stride.get() + (window_left - x) * channels
            _copy_rows(k, window, values, corner, stride.get(), out_height, values)
            k.leave(DONE)
        resize.run(k, [pixels.get(), stride.get(), y_stop - y, x_stop - x], room, window)

    return Compiled(body, 10)


@jit.once
def renderer(
    channels: int, interpolation: str, dtype: np.dtype, planar: bool, files: bool
) -> Compiled:
    """(table, objects, count, geometry, out, height, width, terms, scratch, its bytes).

    It gives how many rows are not DONE, and writes what became of each to the table.
    """
    files = files and channels in (1, 3) and jpeg_region.decoder() is not None
    window, write = _window(channels, interpolation, files), levels.writer(channels, dtype, planar)

    def body(
        k: Kernel,
        table: Value,
        objects: Value,
        count: Value,
        geometry: Value,
        out: Value,
        *rest: Value,
    ) -> None:
        height, width, terms, scratch, scratch_bytes = rest
        missed = k.variable()
        for row in k.range(count):
            image = _image(k, table, objects, row)
            outcome = k.call(
                window, *image, geometry + row * 72, height, width, scratch, scratch_bytes
            )
            with k.when(outcome.equals(DONE)):
                target = out + row * height * width * (channels * dtype.itemsize)
                k.call(write, scratch, height * width, target, terms, 1)
            k.store(table + (row + 1) * (8 * FIELDS) - 8, outcome)
            missed.set(missed.get() + outcome.differs(DONE).to(I64))
        k.leave(missed.get())

    return Compiled(body, 10)
