"""Decodes as little of a JPEG as a region needs, to exactly the pixels of a whole decode.

It calls the libjpeg-turbo that Pillow itself uses, from native code and so without the GIL, by its
public interface alone. That reports a fault through a function that must not return, so each
decode runs under C's setjmp. A warning counts as a fault: damaged files are left to Pillow.
"""

import ctypes
import functools
import io
import re
import threading
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from PIL import Image, features

from towerfeed.inputs.base.messages import log
from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import I32, I64, U8, Compiled, Kernel, Value, Variable
from towerfeed.inputs.pictures.jpeg_header import JpegHeader

_FUNCTIONS = (
    "std_error CreateDecompress mem_src read_header start_decompress crop_scanline "
    "skip_scanlines read_scanlines read_coefficients destroy_decompress"
)
# The size of jpeg_decompress_struct in each version of the interface. The library checks it.
_STRUCT_BYTES = {62: 632, 80: 656}
# Fields of that struct, from the part that all versions share.
_SOURCE, _IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_COLOR_SPACE = 40, 48, 52, 64
_GREY, _RGB = 1, 2
# Our state is that struct, then a jpeg_error_mgr, then a jmp_buf, each with room to spare.
_ERRORS, _JUMP, _STATE_BYTES = 1024, 2048, 3072
_EXIT, _EMIT, _FORMAT = 0, 8, 24  # where a jpeg_error_mgr has these functions
_ROWS_A_CALL = 4
_DAMAGE = re.compile(r"Corrupt JPEG data: (?:(\d+) extraneous)?|Inconsistent progression")
_SCAN_ENDS = ("0xd9", "0xda", "0xc4")  # the markers that follow a scan
_STRAY_BYTES = 8  # Some cameras leave so many behind a scan, or any number of one value.
_found = threading.local()
_RST0, _EOI = 0xD0, 0xD9
_LANES = 64
# Subsampled colour is interpolated from its neighbours, which lie up to 2 pixels away.
_MARGIN = 2


def _find() -> tuple[dict[str, int], int]:
    """The functions' addresses, and the interface's version."""
    turbo = features.version("libjpeg_turbo") or "0"
    if tuple(map(int, turbo.split(".")[:2])) < (2, 1):  # Before that, skipping rows had faults.
        raise LookupError("Pillow was built without libjpeg-turbo 2.1 or later")
    library = ctypes.CDLL(Image.core.__file__)  # A look-up goes on into what it links to.
    functions = {name: library[f"jpeg_{name}"] for name in _FUNCTIONS.split()}
    functions["longjmp"] = ctypes.CDLL(None)["_longjmp"]
    addresses = {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in functions.items()}
    return addresses, int(str(features.version("jpg")).replace(".", ""))


def _jump_back(c: dict[str, int], k: Kernel, state: Value) -> None:
    k.call(c["longjmp"], state + _JUMP, 1)


def _on_warning(k: Kernel, state: Value, handle: Callable[[Kernel, Value], object]) -> None:
    def emit(k: Kernel, state: Value, level: Value) -> None:
        with k.when(level.to(I32) < 0):
            handle(k, state)

    k.store(state + _ERRORS + _EMIT, k.address_of(Compiled(emit, 2)))


def _reading(
    body: Callable[..., None], arguments: int, on_warning: Callable[..., None]
) -> Compiled:
    """(data, length, ...): reads the header, then runs `body(c, k, state, ...)`. Faults give 0."""
    c, version = _find()

    def read(k: Kernel, state: Value, data: Value, length: Value, *rest: Value) -> None:
        k.leave_if(k.set_jump(state + _JUMP))
        k.store(state, k.call(c["std_error"], state + _ERRORS))
        k.store(
            state + _ERRORS + _EXIT, k.address_of(Compiled(functools.partial(_jump_back, c), 1))
        )
        _on_warning(k, state, functools.partial(on_warning, c))
        k.call(c["CreateDecompress"], state, version, _STRUCT_BYTES[version])
        k.call(c["mem_src"], state, data, length)
        k.call(c["read_header"], state, 1)
        body(c, k, state, *rest)

    def read_and_free(k: Kernel, *given: Value) -> None:
        state = k.stack(_STATE_BYTES)  # A new one each time: it would keep the last file's tables.
        result = k.call(Compiled(read, 3 + arguments), state, *given)
        k.call(c["destroy_decompress"], state)
        k.leave(result)

    return Compiled(read_and_free, 2 + arguments)


def _decode_rows(c: dict[str, int], k: Kernel, state: Value, *arguments: Value) -> None:
    """Gives 1 if it wrote every row. `left` is a multiple of the block width.

    Where colour is subsampled, the 2 columns next to a cut differ from those of a whole decode.
    """
    height, width, top, left, rows, columns, channels, target, stride = arguments
    for field, expected in ((_IMAGE_HEIGHT, height), (_IMAGE_WIDTH, width)):
        k.leave_if(k.load(state + field, I32).to(I64).differs(expected))
    k.store(state + _OUT_COLOR_SPACE, channels.equals(1).choose(k.constant(_GREY, I32), _RGB))
    k.leave_if(k.call(c["start_decompress"], state).to(I32).equals(0))

    span = k.stack(8)
    k.store(span, left.to(I32))
    k.store(span + 4, columns.to(I32))
    k.call(c["crop_scanline"], state, span, span + 4)
    k.leave_if(k.load(span, I32).to(I64).differs(left))
    k.leave_if(k.load(span + 4, I32).to(I64).differs(columns))
    with k.when(top > 0):
        k.leave_if(k.call(c["skip_scanlines"], state, top).to(I32).to(I64).differs(top))
    done, lines = k.variable(), k.stack(8 * _ROWS_A_CALL)
    with k.loop_while(lambda: done.get() < rows):
        for line in range(_ROWS_A_CALL):
            k.store(lines + 8 * line, target + (done.get() + line) * stride)
        wanted = (rows - done.get()).at_most(_ROWS_A_CALL)
        count = k.call(c["read_scanlines"], state, lines, wanted).to(I32).to(I64)
        k.leave_if(count.equals(0))
        done.add(count)
    k.leave(1)


def _try_out(decode: Compiled) -> None:
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).save(file, "JPEG")
    data, found = np.frombuffer(file.getvalue(), np.uint8), np.zeros((20, 64, 3), np.uint8)
    decode.call(data, len(data), 48, 64, 21, 16, 20, 32, 3, found, 64 * 3)
    if not np.array_equal(found[:, 2:30], np.asarray(Image.open(file))[21:41, 18:46]):
        raise LookupError("its pixels differ from Pillow's")


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
def _judge_warning(state: int) -> bool:
    """Whether libjpeg's latest warning tells of lost or changed data. If so, notes its words."""
    write = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)
    write.from_address(state + _ERRORS + _FORMAT)(state, text := ctypes.create_string_buffer(200))
    if not (match := _DAMAGE.match(words := text.value.decode())):
        return False
    if match[1]:
        if not words.endswith(_SCAN_ENDS):  # Webcams pad each segment, and no pixel depends on it.
            return False
        source = ctypes.c_uint64.from_address(state + _SOURCE).value
        stop = ctypes.c_uint64.from_address(source).value - _found.start
        stray = _found.data[max(0, stop - int(match[1])) : stop][_STRAY_BYTES:]
        if len(set(stray)) <= 1:
            return False
    _found.words = words
    return True


@jit.once
def _checker() -> Compiled | None:
    def body(c: dict[str, int], k: Kernel, state: Value) -> None:
        def judge(k: Kernel, state: Value) -> None:
            address = ctypes.cast(_judge_warning, ctypes.c_void_p).value or 0
            with k.when(k.call(address, state).differs(0)):
                _jump_back(c, k, state)

        _on_warning(k, state, judge)
        k.call(c["read_coefficients"], state)

    # Flaws in the header, such as a wrong version number, change no pixel.
    return region_decoder() and _reading(body, 0, on_warning=lambda *_: None)


def damage(data: bytes) -> str | None:
    """libjpeg's words for a fault in the coded blocks, which Pillow fills in without a word.

    A JPEG has no checksum, so a few changed bits may pass. Memory follows the size in the header.
    """
    array = np.frombuffer(data, np.uint8)
    _found.data, _found.start, _found.words = data, array.ctypes.data, None
    if checker := _checker():
        checker.call(array, len(data))
    return _found.words


def _blocks(pixels: Value, block: Value) -> Value:
    return (pixels + block - 1) // block


def _segments(header: JpegHeader) -> Value:
    rows = _blocks(header.height, header.block_height)
    blocks = rows * _blocks(header.width, header.block_width)
    return (header.interval > 0).choose(_blocks(blocks, header.interval.at_least(1)), 1)


def work_bytes(header: JpegHeader, length: Value) -> Value:
    """The room that `region_decoder` needs besides the pixels."""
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
        at.add(_LANES)
    with k.loop_while(lambda: at.get() + 1 < end):
        with k.when(markers(0)):
            marker(at.get())
        at.add(1)


def _cover(
    start: Value, stop: Value, block: Value, unit: Value, side: Value
) -> tuple[Value, Value]:
    """The whole units that hold a span and its margin, as pixels within `side`."""
    margin = (block > 8).to(I64) * _MARGIN
    # In a sliver of up to 4 pixels, libjpeg would not interpolate colour.
    first = (start - margin).at_most(side - 5).at_least(0) // unit * unit
    return first, (_blocks(stop + margin, unit) * unit).at_most(side)


def _join(
    k: Kernel, data: Value, header: JpegHeader, starts: Value, box: list[Value], target: Value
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
        number.add(taken)
        end.add(size)
    k.store(end.get() - 1, k.constant(_EOI, U8))
    return end.get() - target


@jit.once
def region_decoder() -> Compiled | None:
    """A kernel that decodes a region of a stored JPEG, or None without libjpeg-turbo.

    Rows below the region are never decoded. Blocks above and beside it are only Huffman-decoded, as
    nothing else says where the next one starts. Restart markers do say so: then the segments under
    the region are joined into a small JPEG, and only that is decoded.

    It takes (data, length, header, top, bottom, left, right, channels, work, target, stride).
    `target` has room for the whole image. It gives the address of the region's first pixel, or 0.
    """
    try:
        _try_out(decode := _reading(_decode_rows, 9, _jump_back))
    except (AttributeError, LookupError, OSError) as error:
        log.warning(
            "JPEGs are decoded whole, which is slower, and `verify` finds less damage in them, as "
            "libjpeg-turbo cannot be called (%s). Pillow's wheel from PyPI has it.",
            error,
        )
        return None

    def body(k: Kernel, data: Value, length: Value, header_at: Value, *arguments: Value) -> None:
        top, bottom, left, right, channels, work, target, stride = arguments
        header = JpegHeader.at(k, header_at)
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

    return Compiled(body, 11)
