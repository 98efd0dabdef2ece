"""python -m tests.inputs.pictures.fuzz SEED ROUNDS [FILE...]

Damages JPEGs and renders them between pages that may not be touched, so a stray read or write
kills the process. Every result must be that of Pillow's whole decode.
"""

import collections
import ctypes
import mmap
import sys
import warnings
from pathlib import Path

import numpy as np

from tests.inputs.pictures.samples import any_geometry, any_jpeg, noise, saved
from towerfeed.inputs.pictures import batch, fused, picture, resample
from towerfeed.inputs.pictures.levels import Normalization

ROOM = 2**24


class Guarded:
    def __init__(self):
        self.memory = np.frombuffer(mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE), np.uint8)
        for page in (self.memory, self.memory[-mmap.PAGESIZE :]):
            address = ctypes.c_void_p(page.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0

    def take(self, size, at_end=True):
        room = self.memory[mmap.PAGESIZE : -mmap.PAGESIZE]
        return room[ROOM - size :] if at_end else room[:size]

    def copy(self, array, at_end):
        placed = self.take(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
        placed[:] = array
        return placed


def damaged(rng, data):
    data = bytearray(data)
    header = data.find(b"\xff\xda") + 14
    for _ in range(rng.integers(0, 4)):
        at = int(rng.integers(min(len(data), header) if rng.random() < 0.6 else len(data)))
        match rng.integers(8):
            case 0:
                del data[at + 1 :]
            case 1:
                del data[at + 1 : at + int(rng.integers(2, 20))]
            case 2:
                data[at:at] = bytes([0xFF, rng.choice([0, 0xD0, 0xD3, 0xD9, 0xDA, 0xC0, 0xFF])])
            case 3:
                data[at] = rng.choice([0, 1, 0xFF])
            case 4:
                data[at] ^= 1 << int(rng.integers(8))
            case _:
                data[at] = rng.integers(256)
    return bytes(data)


def main(seed, rounds, *paths):
    rng = np.random.default_rng(int(seed))
    files = [Path(path).read_bytes() for path in paths] + [any_jpeg(rng) for _ in range(60)]
    xmp = b'http://ns.adobe.com/xap/1.0/\0<a tiff:Orientation="6"/>'
    plain = saved(noise(rng, 20, 30))
    files += [plain[:2] + b"\xff\xe1" + (len(xmp) + 2).to_bytes(2) + xmp + plain[2:]] * 3
    inputs, outputs, scratch = Guarded(), Guarded(), Guarded()
    fused.scratch = lambda size: fused.Scratch(scratch.take(size))  # just what a kernel asks for
    decode, counts = picture.decode, collections.Counter()
    picture.decode = lambda *given, **named: counts.update(["slow"]) or decode(*given, **named)
    for _ in range(int(rounds)):
        data, at_end = damaged(rng, files[rng.integers(len(files))]), rng.random() < 0.8
        file = inputs.copy(np.frombuffer(data, np.uint8), at_end).data
        (size,), failures = batch.sizes([file])
        if (size[0] + 4) * (size[1] + 32) > ROOM // 40:
            continue
        window = rng.integers(1, 40, 2)
        geometry = [any_geometry(rng, size, window)]
        geometry[0][batch.FLIP] = rng.integers(8)
        options = {"interpolation": rng.choice(list(resample.REACH))}
        if rng.random() < 0.3:
            options["fill"] = (1, 2, 3)
            for column in batch.WINDOW_TOP, batch.WINDOW_LEFT:
                geometry[0][column] += rng.integers(-40, 40)
        expected = np.zeros((1, *window, 3), np.uint8)
        if rng.random() < 0.3:
            options |= {"levels": Normalization(), "layout": "CHW"}
            expected = np.zeros((1, 3, *window), np.float16)
        out = outputs.copy(expected + 1, at_end)
        failures |= batch.render([file], geometry, out, **options)
        try:
            pixels = decode(data, channels=3)
        except picture.Unreadable:
            assert failures, data
            counts["refused"] += 1
        else:
            assert not failures and pixels.shape[:2] == tuple(size), (failures, data)
            batch.render([inputs.copy(pixels, at_end)], geometry, expected, **options)
        assert np.array_equal(out, expected), (geometry, data)
        counts["all"] += 1
    print(counts["all"] - counts["slow"], counts["slow"] - counts["refused"], counts["refused"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
