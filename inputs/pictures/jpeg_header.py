"""Native reading of a JPEG's header: its size, its EXIF turn and how its blocks lie.

It covers only well-formed files of the common kinds, where it agrees with Pillow. It gives up on
anything else, which is then Pillow's to decode or refuse. It reads nothing outside the file.
"""

from typing import NamedTuple

from towerfeed.inputs.base.limits import MAX_PIXELS
from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import I32, I64, U8, Kernel, Value, Variable

_SOF0, _SOF2, _DHT, _SOS, _DQT, _DRI, _COM = 0xC0, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD, 0xFE
_APP0, _APP1, _APP2, _APP14 = 0xE0, 0xE1, 0xE2, 0xEE
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_TIFF_TYPE_BYTES = (0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8)


class JpegHeader(NamedTuple):
    height: Value  # as stored
    width: Value
    components: Value
    orientation: Value
    block_height: Value  # of an MCU, the unit that holds all components
    block_width: Value
    one_scan: Value  # 0 where the pixels come in several passes
    interval: Value  # blocks from one restart marker to the next, or 0
    size_at: Value  # where the file states its size
    scan_at: Value  # where the coded blocks start

    @classmethod
    def at(cls, k: Kernel, address: Value) -> "JpegHeader":
        return cls(*k.fields(address, len(cls._fields)))

    def upright(self) -> tuple[Value, Value]:
        turned = self.orientation >= 5
        return turned.choose(self.width, self.height), turned.choose(self.height, self.width)


HEADER_BYTES = 8 * len(JpegHeader._fields)


def _number(k: Kernel, address: Value, size: int = 1, big_endian: bool = True) -> Value:
    digits = [k.load(address + at, U8).to(I64) for at in range(size)]
    digits = digits[::-1] if big_endian else digits
    return sum((digit << 8 * at for at, digit in enumerate(digits)), k.constant(0))


def _starts_with(k: Kernel, start: Value, end: Value, prefix: bytes) -> Value:
    found = k.variable(0)
    with k.when(start + len(prefix) <= end):
        same = k.load(start, U8, len(prefix)).equals(k.numbers(prefix, U8))
        found.set(same.view(type(I64)(len(prefix))).equals(-1).to(I64))
    return found.get().equals(1)


def _read_exif(k: Kernel, tiff: Value, end: Value, orientation: Variable) -> None:
    big = _starts_with(k, tiff, end, b"MM\0*")
    k.leave_if((tiff + 8 > end) | ~(big | _starts_with(k, tiff, end, b"II*\0")))

    def number(address: Value, size: int) -> Value:
        return big.choose(_number(k, address, size), _number(k, address, size, False))

    directory = tiff + number(tiff + 4, 4)
    k.leave_if(directory + 2 > end)
    for index in k.range(number(directory, 2)):
        entry = directory + 2 + index * 12
        k.leave_if(entry + 12 > end)
        kind, count = number(entry + 2, 2), number(entry + 4, 4)
        k.leave_if(kind >= len(_TIFF_TYPE_BYTES))
        nibbles = sum(size << 4 * at for at, size in enumerate(_TIFF_TYPE_BYTES))
        size = ((k.constant(nibbles) >> kind * 4) & 15) * count
        # Pillow reads no tag after one whose value lies outside.
        k.leave_if((size > 4) & (tiff + number(entry + 8, 4) + size > end))
        with k.when(number(entry, 2).equals(0x0112)):
            k.leave_if(kind.differs(3) | count.differs(1))
            orientation.set(number(entry + 8, 2))


def _read_xmp(k: Kernel, start: Value, end: Value, orientation: Variable) -> None:
    at, name = Variable(start), b"tiff:Orientation"
    with k.loop_while(lambda: (at.get() + len(name) < end) & (orientation.get() < 0)):
        with k.when(k.load(at.get(), I32).equals(int.from_bytes(name[:4], "little"))):
            for prefix in (name + b'="', name + b">"):
                with k.when(_starts_with(k, at.get(), end - 1, prefix)):
                    digit = _number(k, at.get() + len(prefix)) - ord("0")
                    orientation.set(((digit >= 0) & (digit <= 9)).choose(digit, -1))
        at.add(1)


@jit.compiled(3)
def reader(k: Kernel, data: Value, length: Value, target: Value) -> None:
    """Writes the header and gives 1, or gives 0 for a file that is not covered."""
    k.leave_if(~_starts_with(k, data, data + length, b"\xff\xd8"))
    at, marker = Variable(data + 2), k.variable()
    frame, progressive, interval, scanned, exifs, xmp, xmp_end = (k.variable() for _ in range(7))
    orientation = k.variable(-1)
    with k.loop_while(lambda: marker.get().differs(_SOS)):
        k.leave_if(at.get() + 4 > data + length)
        kind, body = _number(k, at.get() + 1), at.get() + 4
        size = _number(k, at.get() + 2, 2) - 2
        end = body + size
        k.leave_if(_number(k, at.get()).differs(0xFF) | (size < 0) | (end > data + length))
        is_frame = (kind >= _SOF0) & (kind <= _SOF2)
        k.leave_if(~(is_frame | (kind >> 4).equals(0xE) | kind.among(_DHT, _SOS, _DQT, _DRI, _COM)))
        k.leave_if(kind.among(_APP0, _APP14) & (size < 7) | kind.equals(_APP2) & (size < 14))
        with k.when(is_frame):
            k.leave_if(frame.get().differs(0) | (size < 6))
            k.leave_if(size.differs(_number(k, body + 5) * 3 + 6))
            frame.set(body)
            progressive.set(kind.equals(_SOF2).to(I64))
        with k.when(kind.equals(_DRI)):
            k.leave_if(size.differs(2))
            interval.set(_number(k, body, 2))
        with k.when(kind.equals(_SOS)):
            k.leave_if(size < 1)
            scanned.set(_number(k, body))
        with k.when(kind.equals(_APP1) & _starts_with(k, body, end, _EXIF)):
            k.leave_if(exifs.get() > 0)
            exifs.set(k.constant(1))
            _read_exif(k, body + len(_EXIF), end, orientation)
        with k.when(kind.equals(_APP1) & _starts_with(k, body, end, _XMP)):
            xmp.set(body)
            xmp_end.set(end)
        marker.set(kind)
        at.set(end)

    body = frame.get()
    k.leave_if(body.equals(0))
    height, width = _number(k, body + 1, 2), _number(k, body + 3, 2)
    components = _number(k, body + 5)
    k.leave_if(_number(k, body).differs(8) | ~components.among(1, 3))
    k.leave_if((height * width).equals(0) | (height * width > MAX_PIXELS))
    sampling = _number(k, body + 7)
    k.leave_if(~sampling.among(0x11, 0x12, 0x21, 0x22))
    k.leave_if(components.equals(1) & sampling.differs(0x11))
    with k.when(components.equals(3)):
        k.leave_if(_number(k, body + 10).differs(0x11) | _number(k, body + 13).differs(0x11))
    _read_xmp(k, xmp.get(), xmp_end.get(), orientation)
    turn = orientation.get()
    header = JpegHeader(
        height,
        width,
        components,
        orientation=((turn >= 1) & (turn <= 8)).choose(turn, 1),
        block_height=(sampling & 15) * 8,
        block_width=(sampling >> 4) * 8,
        one_scan=(progressive.get().equals(0) & scanned.get().equals(components)).to(I64),
        interval=interval.get(),
        size_at=body + 1 - data,
        scan_at=at.get() - data,
    )
    for field, value in enumerate(header):
        k.store(target + 8 * field, value)
    k.leave(1)
