"""Runs of images to output pixels, in one pass from crop to output.

A run is a list or object array whose items are encoded files (bytes) or uint8 HWC arrays, or it
is one uint8 array [n, height, width, channels]. Every call may be made from many threads at once,
and starts none. A file that cannot be decoded is reported, not raised: `Failures` maps its place
in the run to the cause, and `picture.Unreadable(name, cause)` is the error to raise for it.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from towerfeed.inputs.pictures import fused, picture, resample
from towerfeed.inputs.pictures.levels import FLOATS, Normalization, terms

Images = Sequence[bytes | np.ndarray] | np.ndarray
Failures = dict[int, str]

# The columns of a geometry, int64 [n, 9]. In order: cut the box out of the upright image, resize
# it, cut a window of the output's size out of that, and turn the window over. FLIP holds the
# bits MIRRORED and UPSIDE_DOWN for that, and BOX_MIRRORED to mirror the box before the resize.
TOP, LEFT, HEIGHT, WIDTH, RESIZED_HEIGHT, RESIZED_WIDTH, WINDOW_TOP, WINDOW_LEFT, FLIP = range(9)


def sizes(images: Images) -> tuple[np.ndarray, Failures]:
    """Upright (height, width) as int64 [n, 2], from headers only. A failed row has (1, 1).

    An image of more than `picture.MAX_PIXELS` fails. One that passes may still fail to decode.
    """
    found, failures = np.empty((len(images), 2), np.int64), {}
    run = fused.AddressTable(images)
    if fused.sizes_kernel().call(run.address, run.objects, len(images), found):
        for row in np.flatnonzero(found[:, 0] == 0).tolist():
            try:
                is_array = isinstance(image := images[row], np.ndarray)
                found[row] = np.shape(image)[:2] if is_array else picture.size(bytes(image))
            except picture.Unreadable as error:
                failures[row], found[row] = error.cause, 1
    return found, failures


def whole(sizes: np.ndarray) -> np.ndarray:
    """The geometry that leaves images of these sizes as they are."""
    geometry = np.zeros((len(sizes), 9), np.int64)
    geometry[:, HEIGHT : WIDTH + 1] = geometry[:, RESIZED_HEIGHT : RESIZED_WIDTH + 1] = sizes
    return geometry


@functools.cache
def _suits(dtype: np.dtype, normalised: bool) -> bool:
    return dtype.isnative and dtype.name in (FLOATS if normalised else ["uint8"])


def render(
    images: Images,
    geometry: np.ndarray,
    out: np.ndarray,
    *,
    interpolation: str = "bilinear",
    fill: Sequence[int] | None = None,
    levels: Normalization | None = None,
    layout: str = "HWC",
    on_fallback: Callable[[bytes], object] | None = None,
) -> Failures:
    """Writes each image's window to `out[row]`, and zeros for a row that fails.

    `out` is C-contiguous, [n, height, width, channels] or for layout "CHW" [n, channels, height,
    width]. It is uint8, or with `levels` float32, float16 or bfloat16: the normalised value of
    the rounded uint8 pixel. Files are decoded to its 3 (RGB) or 1 (grey) channels, with alpha
    dropped. Arrays must have its number of channels, whatever that is.

    The resize is within 2 levels of Pillow's `image.crop(box).resize(size)`, and equal to it for
    "nearest". An axis that keeps its length is copied exactly. A pixel does not depend on the
    window or the flip, nor on whether its image came encoded or decoded.

    What a window shows beyond the resized image is `fill`: one level, or one for each channel.
    With no `fill` such a window raises ValueError, as does a box that is not within its array.
    A file that does not hold its box is a failed row. `on_fallback` gets each file that Pillow
    decoded, which includes every JPEG of which libjpeg warned.
    """
    if out.ndim != 4 or len(out) != len(images) or not out.flags.carray:
        raise ValueError(f"The output must be {len(images)} images, contiguous and writable.")
    if layout not in ("HWC", "CHW") or not _suits(out.dtype, levels is not None):
        raise ValueError(f"Images cannot be written as {out.dtype} {layout} with {levels=}.")
    height, width, channels = (*out.shape[2:], out.shape[1]) if layout == "CHW" else out.shape[1:]
    geometry = np.ascontiguousarray(geometry, np.int64)
    if geometry.shape != (len(images), 9) or interpolation not in resample.REACH:
        raise ValueError(f"Cannot resize by a geometry of {geometry.shape} and {interpolation!r}.")
    geometry_at, out_at = geometry.ctypes.data, out.ctypes.data
    row_bytes = height * width * channels * out.itemsize
    gains = 0 if levels is None else terms(levels, channels)
    line = 0 if fill is None else np.full((1, channels), fill, np.uint8).repeat(width, 0)

    def attempt(some: Images, first: int, scratch_bytes: int = 0) -> list[int]:
        """What became of each row, or nothing if all are done."""
        run, scratch = fused.AddressTable(some, channels), fused.scratch(scratch_bytes)
        kernel = fused.render_kernel(
            channels, interpolation, out.dtype, layout == "CHW", run.has_files
        )
        places = geometry_at + first * 72, out_at + first * row_bytes
        rows = run.address, run.objects, len(some), *places
        missed = kernel.call(*rows, height, width, line, gains, scratch.address, scratch.size)
        return run.outcomes if missed else []

    def finish(row: int, image: bytes | np.ndarray, outcome: int) -> None:
        while outcome != fused.DONE:
            if outcome == fused.BAD_WINDOW:
                raise ValueError("A window lies outside its resized image.")
            if outcome == fused.BAD_BOX and isinstance(images[row], np.ndarray):
                raise ValueError("A box lies outside its image.")
            if outcome == fused.BAD_BOX:
                raise picture.Unreadable("", "its pixels do not match its header")
            if outcome > fused.MAX_SCRATCH_BYTES:
                cause = "resizing it would take more than 4 GiB. Shrink the file, or crop it first."
                raise picture.Unreadable("", picture.Unsupported(cause))
            if outcome == fused.NOT_COVERED and not isinstance(image, np.ndarray):
                image = picture.decode(data := bytes(image), channels=channels)
                if on_fallback:
                    on_fallback(data)
            (outcome,) = attempt([image], row, outcome) or [fused.DONE]

    failures = {}
    for row, outcome in enumerate(attempt(images, 0) if out.size else []):
        try:
            finish(row, images[row], outcome)
        except picture.Unreadable as error:
            failures[row], out[row] = error.cause, 0
    return failures


def decode(files: Images) -> tuple[list[np.ndarray], Failures]:
    """Each whole file as writable, upright RGB, as Pillow decodes it. A failed row is black."""
    found, failures = sizes(files)
    geometry, decoded = whole(found), []
    for row, size in enumerate(found.tolist()):
        out = np.zeros((1, *size, 3), np.uint8)
        if row not in failures and (failed := render([files[row]], geometry[row : row + 1], out)):
            failures[row] = failed[0]
        decoded.append(out[0])
    return decoded, dict(sorted(failures.items()))
