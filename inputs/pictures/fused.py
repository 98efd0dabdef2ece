"""The native loops behind batch.py: for each row, from its file or array to its output.

A row comes as 6 int64: its address, its length in bytes (or _ARRAY), an array's height, width and
bytes from row to row, and a place for its outcome. A run of files may instead come as the
address of an object array, which takes Python no time for each row. Work is done in scratch
memory, in the cache.
"""

import array
import threading
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import I64, U8, Kernel, Value, Variable
from towerfeed.inputs.pictures import jpeg_header, levels, libjpeg, resample
from towerfeed.inputs.pictures.jpeg_header import HEADER_BYTES, JpegHeader

_ARRAY = -1
_FIELDS = 6
# What became of a row. A larger number is the bytes of scratch that it needs.
DONE, NOT_COVERED, BAD_BOX, BAD_WINDOW = range(4)
# The bits of a geometry's FLIP: for the window, in either direction, and for the box.
MIRRORED, UPSIDE_DOWN, BOX_MIRRORED = 1, 2, 4
_LONGEST = 2**30
# In CPython an object's id is its address. These are the distances to the fields of a bytes object.
_TYPE, _LENGTH, _DATA = object.__basicsize__ - 8, object.__basicsize__, bytes.__basicsize__ - 1
MAX_SCRATCH_BYTES = 2**32
_FIRST_BYTES, _KEPT_BYTES = 2**22, 2**27  # Only the pages that are touched take memory.
_thread = threading.local()


def _image(k: Kernel, table: Value, objects: Value, row: Value) -> list[Value]:
    """A row's first 5 fields. Among `objects`, what is not bytes counts as an empty file."""
    fields = [Variable(field) for field in k.fields(table + row * (8 * _FIELDS), _FIELDS - 1)]
    with k.when(objects.differs(0)):
        item = k.load(objects + row * 8)
        with k.when(k.load(item + _TYPE).equals(id(bytes))):
            fields[0].set(item + _DATA)
            fields[1].set(k.load(item + _LENGTH))
    return [field.get() for field in fields]


@jit.compiled(4, brief=True)
def sizes_kernel(k: Kernel, table: Value, objects: Value, count: Value, sizes: Value) -> None:
    """Writes upright sizes, or 0. Gives how many it missed."""
    header, missed = k.stack(HEADER_BYTES), k.variable()
    for row in k.range(count):
        data, length, *size, _ = _image(k, table, objects, row)
        covered = k.call(jpeg_header.reader(), data, length, header).equals(1)
        for at, side in enumerate(JpegHeader.at(k, header).upright()):
            k.store(sizes + row * 16 + 8 * at, covered.choose(side, size[at]))
        missed.add((~covered & length.differs(_ARRAY)).to(I64))
    k.leave(missed.get())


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
    header, decoder = JpegHeader.at(k, header_at), libjpeg.region_decoder()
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


def _stored_stride(header: JpegHeader, channels: int) -> Value:
    return (header.width * channels).rounded_up(32)


@jit.compiled(12)
def _window(channels: int, interpolation: str, files: bool, k: Kernel, *arguments: Value) -> None:
    """Writes uint8 HWC to `window`, with `step` bytes from row to row.

    The window lies within the resized image, or has no rows, which is a BAD_WINDOW.
    """
    data, length, array_height, array_width, array_stride, geometry = arguments[:6]
    window, step, out_height, out_width, scratch, scratch_bytes = arguments[6:]
    top, left, height, width, tall, wide, window_top, window_left, flip = k.fields(geometry, 9)
    for side in (tall, wide):
        k.leave_if((out_height < 1) | (side < 1) | (side > _LONGEST), BAD_WINDOW)
    is_file, header_at = length.differs(_ARRAY), k.stack(HEADER_BYTES)
    sides = [Variable(array_height), Variable(array_width)]
    work_bytes, stored_bytes = k.variable(), k.variable()
    with k.when(is_file):
        if files:
            k.leave_if(k.call(jpeg_header.reader(), data, length, header_at).equals(0), NOT_COVERED)
            header = JpegHeader.at(k, header_at)
            k.leave_if(header.components > channels, NOT_COVERED)
            for variable, side in zip(sides, header.upright(), strict=True):
                variable.set(side)
            work_bytes.set(libjpeg.work_bytes(header, length))
            stored_bytes.set((header.height + resample.ROWS) * _stored_stride(header, channels))
        else:
            k.leave(NOT_COVERED)
    for start, count, side in ((top, height, sides[0].get()), (left, width, sides[1].get())):
        k.leave_if((start < 0) | (count < 1) | (count > _LONGEST) | (start > side - count), BAD_BOX)

    rows = resample.Axis(interpolation, height, tall, window_top, out_height, down=True)
    columns = resample.Axis(interpolation, width, wide, window_left, out_width, down=False)
    resize, values = resample.Resampler(rows, columns, channels), out_width * channels
    staged_bytes = (rows.needed + resample.ROWS) * columns.needed * channels
    places, decoding = [scratch], (work_bytes.get(), stored_bytes.get())
    for size in (*resize.room, staged_bytes, *decoding):
        # Vectors read and write past the ends.
        places.append((places[-1] + size + resize.spare_bytes).rounded_up(jit.CACHE_LINE))
    *room, staged, work, stored, end = places
    k.leave_if(end - scratch > scratch_bytes, end - scratch + jit.CACHE_LINE)

    y, y_stop = rows.fill(k, room[0], flip & UPSIDE_DOWN)
    x, x_stop = columns.fill(k, room[1], flip & MIRRORED)
    mirrored = (flip & BOX_MIRRORED).differs(0)
    with k.when(mirrored):
        columns.mirror(k, room[1], x_stop - x)
    x, x_stop = mirrored.choose(width - x_stop, x), mirrored.choose(width - x, x_stop)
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
        _copy_rows(k, window, step, corner, stride.get(), out_height, values)
        k.leave(DONE)
    resize.run(k, [pixels.get(), stride.get(), y_stop - y, x_stop - x], room, [window, step])


def _cut_to_image(k: Kernel, geometry: Value, sides: list[Value]) -> tuple[Value, list[Value]]:
    """The geometry of the part of a window that lies in the resized image.

    Also gives that part's place in the output, as (top, height, left, width).
    """
    inner, place, fields = k.stack(72), [], k.fields(geometry, 9)
    k.copy(inner, geometry, 72)
    for axis, (side, bit) in enumerate(zip(sides, (UPSIDE_DOWN, MIRRORED), strict=True)):
        resized, start = fields[4 + axis], fields[6 + axis]
        before = (-start).at_least(0).at_most(side)
        count = ((resized - start).at_most(side) - before).at_least(0)
        k.store(inner + 8 * (6 + axis), start.at_most(resized - 1).at_least(0))
        place += [(fields[8] & bit).equals(0).choose(before, side - before - count), count]
    return inner, place


def _frame(
    k: Kernel, target: Value, rows: Value, stride: Value, line: Value, part: list[Value]
) -> None:
    """Writes `line` all round `part`: (top, height, left, width), with the last two in bytes."""
    top, height, left, size = part
    for y in k.range(rows):
        stop = left + ((y >= top) & (y < top + height)).choose(size, 0)
        k.copy(target + y * stride, line, left)
        k.copy(target + y * stride + stop, line, stride - stop)


@jit.compiled(11)
def render_kernel(
    channels: int,
    interpolation: str,
    dtype: np.dtype,
    planar: bool,
    files: bool,
    k: Kernel,
    *arguments: Value,
) -> None:
    """Gives how many rows are not DONE, and writes what became of each to the table.

    `line` is one row of the fill, as uint8, or 0 if windows must lie within their images.
    """
    table, objects, count, geometry, out, height, width, line, terms, scratch, room = arguments
    files = files and channels in (1, 3) and libjpeg.region_decoder() is not None
    window = _window(channels, interpolation, files)
    missed, stride, as_is = k.variable(), width * channels, dtype == np.uint8 and not planar
    for row in k.range(count):
        image, target = _image(k, table, objects, row), out + row * height * stride * dtype.itemsize
        inner, (top, tall, left, wide) = _cut_to_image(k, geometry + row * 72, [height, width])
        framed = (tall * wide).differs(height * width)
        canvas, used = (target, 0) if as_is else (scratch, (height * stride).rounded_up(64))
        # A window that is all fill still reads a pixel, which finds a file that is unreadable.
        corner = canvas + top.at_most(height - 1) * stride + left.at_most(width - 1) * channels
        rows = (~framed | line.differs(0)).choose(tall.at_least(1), 0)
        place = corner, stride, rows, wide.at_least(1)
        outcome = k.call(window, *image, inner, *place, scratch + used, room - used)
        outcome = (outcome > BAD_WINDOW).choose(outcome + used, outcome)
        with k.when(outcome.equals(DONE)):
            with k.when(framed):
                part = [top, tall, left * channels, wide * channels]
                _frame(k, canvas, height, stride, line, part)
            if not as_is:
                write = levels.writer(channels, dtype, planar)
                k.call(write, scratch, height * width, target, terms)
        k.store(table + (row + 1) * (8 * _FIELDS) - 8, outcome)
        missed.add(outcome.differs(DONE).to(I64))
    k.leave(missed.get())


class AddressTable:
    """A run of images as these kernels read it. It keeps what its addresses point to alive.

    Making it holds the GIL, so it avoids NumPy, where each call takes microseconds.
    """

    def __init__(self, images: Sequence[Any] | np.ndarray, channels: int | None = None) -> None:
        self._held: list[Any] = []
        self.has_files, self.objects, fields = False, 0, list[int]()
        if _lists_files(images):
            self._held.append(images)
            self.has_files, self.objects = True, images.ctypes.data
            fields, images = [0] * (_FIELDS * len(images)), ()
        elif isinstance(images, np.ndarray) and images.ndim == 4:
            self._held.append(held := _packed(images, channels, 4))
            start, (step, stride) = held.ctypes.data, held.strides[:2]
            fields = [0, _ARRAY, *held.shape[1:3], stride, 0] * len(held)
            fields[::_FIELDS] = [start + row * step for row in range(len(held))]
            images = ()
        for image in images:
            if type(image) is bytes:
                fields += id(image) + _DATA, len(image), 0, 0, 0, 0
                self.has_files = True
            elif isinstance(image, np.ndarray):
                image = _packed(image, channels, 3)
                fields += image.ctypes.data, _ARRAY, *image.shape[:2], image.strides[0], 0
            else:
                image = np.frombuffer(image, np.uint8)
                fields += image.ctypes.data, len(image), 0, 0, 0, 0
                self.has_files = True
            self._held.append(image)
        self._table = array.array("q", fields)
        self.address = self._table.buffer_info()[0]

    @property
    def outcomes(self) -> list[int]:
        return self._table[_FIELDS - 1 :: _FIELDS].tolist()


def _lists_files(images: Any) -> TypeGuard[np.ndarray]:
    """Judged by the first item. A kernel misses any that is not bytes, and it is tried alone."""
    is_list = isinstance(images, np.ndarray) and images.dtype == object and images.strides == (8,)
    return is_list and len(images) > 0 and type(images[0]) is bytes


def _packed(pixels: np.ndarray, channels: int | None, axes: int) -> np.ndarray:
    """`pixels`, with each row's bytes side by side. With no `channels`, none will be read."""
    if channels is None and pixels.ndim > 1:
        return pixels
    if pixels.dtype != np.uint8 or pixels.ndim != axes or pixels.shape[-1] != channels:
        raise ValueError(
            f"An image must be uint8 [height, width, {channels}], "
            f"not {pixels.dtype} {list(pixels.shape[axes - 3 :])}."
        )
    return pixels if pixels.strides[-2:] == (channels, 1) else np.ascontiguousarray(pixels)


class Scratch:
    def __init__(self, memory: np.ndarray) -> None:
        self._memory, self.address, self.size = memory, memory.ctypes.data, len(memory)


def scratch(size: int = 0) -> Scratch:
    """At least `size` bytes, which are this thread's until it asks again."""
    kept = getattr(_thread, "scratch", None)
    if kept is not None and kept.size >= size:
        return kept
    if size > _KEPT_BYTES:
        return Scratch(np.empty(size, np.uint8))
    _thread.scratch = Scratch(np.empty(min(max(2 * size, _FIRST_BYTES), _KEPT_BYTES), np.uint8))
    return _thread.scratch
