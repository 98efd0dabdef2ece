"""Calls the libjpeg-turbo that Pillow itself uses, from native code and so without the GIL.

Only its public interface is used. It reports a fault through a function that must not return, so
each decode runs under C's setjmp. A warning counts as a fault: damaged files are left to Pillow.
"""

import ctypes
import io

import numpy as np
from PIL import Image, features

from towerfeed.inputs.base.messages import log
from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import I32, I64, Compiled, Kernel, Value

_FUNCTIONS = (
    "std_error CreateDecompress mem_src read_header start_decompress crop_scanline "
    "skip_scanlines read_scanlines destroy_decompress"
)
# The size of jpeg_decompress_struct in each version of the interface. The library checks it.
_STRUCT_BYTES = {62: 632, 80: 656}
# Fields of that struct, from the part that all versions share.
_IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_COLOR_SPACE = 48, 52, 64
_GREY, _RGB = 1, 2
# Our state is that struct, then a jpeg_error_mgr, then a jmp_buf, each with room to spare.
_ERRORS, _JUMP, _STATE_BYTES = 1024, 2048, 3072
_ROWS_A_CALL = 4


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


def _compile(c: dict[str, int], version: int) -> Compiled:
    def on_error(k: Kernel, state: Value) -> None:
        k.call(c["longjmp"], state + _JUMP, 1)

    def on_message(k: Kernel, state: Value, level: Value) -> None:
        with k.when(level.to(I32) < 0):
            on_error(k, state)

    def decode(k: Kernel, state: Value, *arguments: Value) -> None:
        data, length, height, width, top, left, rows, columns, channels, target, stride = arguments
        k.leave_if(k.set_jump(state + _JUMP))
        k.store(state, k.call(c["std_error"], state + _ERRORS))
        for slot, handler in enumerate([Compiled(on_error, 1), Compiled(on_message, 2)]):
            k.store(state + _ERRORS + 8 * slot, k.address_of(handler))
        k.call(c["CreateDecompress"], state, version, _STRUCT_BYTES[version])
        k.call(c["mem_src"], state, data, length)
        k.call(c["read_header"], state, 1)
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
            done.set(done.get() + count)
        k.leave(1)

    def decode_and_free(k: Kernel, *arguments: Value) -> None:
        state = k.stack(_STATE_BYTES)  # A new one each time: it would keep the last file's tables.
        decoded = k.call(Compiled(decode, 12), state, *arguments)
        k.call(c["destroy_decompress"], state)
        k.leave(decoded)

    return Compiled(decode_and_free, 11)


def _try_out(decode: Compiled) -> None:
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).save(file, "JPEG")
    data, found = np.frombuffer(file.getvalue(), np.uint8), np.zeros((20, 64, 3), np.uint8)
    decode.call(data, len(data), 48, 64, 21, 16, 20, 32, 3, found, 64 * 3)
    if not np.array_equal(found[:, 2:30], np.asarray(Image.open(file))[21:41, 18:46]):
        raise LookupError("its pixels differ from Pillow's")


@jit.once
def decoder() -> Compiled | None:
    """A kernel that decodes part of a JPEG, or None where the library is not to be had.

    It takes (data, length, height, width, top, left, rows, columns, channels, target, stride),
    and gives 1 if it wrote every row. `left` is a multiple of the block width. Where colour is
    subsampled, the 2 columns next to a cut differ from those of a whole decode.
    """
    try:
        decode = _compile(*_find())
        _try_out(decode)
    except (AttributeError, LookupError, OSError) as error:
        log.warning(
            "JPEGs are decoded whole, which is slower, as libjpeg-turbo cannot be called (%s). "
            "Pillow's wheel from PyPI has it.",
            error,
        )
        return None
    return decode
