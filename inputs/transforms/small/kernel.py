"""Runs a recipe: copy a window of each image, with a gain and an offset for each channel.

Pad, shift and crop choose the window. Brightness, contrast, normalisation, mean and std fold
into the gain and offset, from one pass of sums. So each output value is written once.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import sides
from towerfeed.inputs.base.limits import MAX_CHANNELS, MAX_SIDE
from towerfeed.inputs.base.seeds import below, hash64
from towerfeed.inputs.columns.gather import dense_rows
from towerfeed.inputs.columns.roles import stored_layout
from towerfeed.inputs.columns.schema import Column, Take
from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import F32, F64, I32, I64, U8, Compiled, Kernel, Value, Variable

# The number of each draw is part of the order: docs/reference/order.md lists them.
SHIFT_Y, SHIFT_X, CROP_Y, CROP_X, FLIP, BRIGHTNESS, CONTRAST, CUTOUT_Y, CUTOUT_X = range(9)
DRAWS_PER_IMAGE = 16
_PIXELS = 8  # a vector
_PREFETCH_BYTES = 2**14  # In a larger image the CPU sees the pattern and follows by itself.


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that the kernel is compiled for."""

    recipe: Any
    centred: bool
    dtype: np.dtype
    channels: int
    height: int
    width: int
    planar_in: bool
    planar_out: bool
    out_height: int
    out_width: int

    @classmethod
    def make(cls, recipe: Any, column: Column, evaluate: bool = False) -> Plan:
        layout = stored_layout(column)
        if layout is None or column.dtype not in (np.uint8, np.float32) or column.ragged:
            raise ValueError(
                f"A recipe takes uint8 or float32 images of a known layout, not rows of {column}. "
                "Convert them, or say where the channels are: from_arrays(..., layout='HWC'). "
                "Encoded images need a step that gives them one size first: Resize((32, 32))."
            )
        shape = column.shape if len(column.shape) == 3 else (*column.shape, 1)
        height, width, channels = (*shape[1:], shape[0]) if layout == "CHW" else shape
        framed = (height + 2 * recipe.pad, width + 2 * recipe.pad)
        if max(framed) > MAX_SIDE or channels > MAX_CHANNELS:
            raise ValueError(
                f"A recipe takes images up to {MAX_SIDE} pixels a side, with pad, and "
                f"{MAX_CHANNELS} channels; these are {framed} with {channels}. Make them smaller."
            )
        out = sides("crop", recipe.crop or framed)
        if out[0] > framed[0] or out[1] > framed[1]:
            raise ValueError(f"crop={out} is larger than the {framed} image. Lower it or add pad.")
        if recipe.shift >= min(framed):
            raise ValueError(
                f"shift={recipe.shift} would move a {framed} image wholly out of its frame. "
                f"Use less than {min(framed)}."
            )
        for name in ("mean", "std"):
            if np.size(getattr(recipe, name)) not in (1, channels):
                raise ValueError(
                    f"{name} must hold 1 number or one for each of {channels} channels."
                )
        recipe = dataclasses.replace(recipe, layout=recipe.layout or layout)
        return cls(
            recipe.for_evaluation() if evaluate else recipe,
            evaluate,
            column.dtype,
            channels,
            height,
            width,
            layout == "CHW" or channels == 1,
            recipe.layout == "CHW" or channels == 1,
            *out,
        )

    @property
    def border(self) -> int:
        return self.recipe.pad + self.recipe.shift

    @property
    def needs_frame(self) -> bool:
        return self.border > 0 or self.planar_in != self.planar_out

    @property
    def output(self) -> Column:
        shape: tuple[int, ...] = (self.out_height, self.out_width, self.channels)
        if self.recipe.layout == "flat":
            return Column((math.prod(shape),), np.float32)
        if self.recipe.layout == "CHW":
            shape = (shape[2], *shape[:2])
        return Column(shape, np.float32, self.recipe.layout)


@dataclasses.dataclass(frozen=True)
class _Pixels:
    """An image in memory. A planar one has a plane a channel; another has all in one plane."""

    k: Kernel
    address: Value
    item: Any
    channels: int
    planar: bool
    height: int
    width: int

    @property
    def planes(self) -> range:
        return range(self.channels if self.planar else 1)

    @property
    def depth(self) -> int:
        """Items a pixel, within a plane."""
        return 1 if self.planar else self.channels

    def at(self, plane: int, y: Any, x: Any) -> Value:
        size = self.depth * (1 if self.item == U8 else 4)
        return self.address + ((y + plane * self.height) * self.width + x) * size

    def moved(self, y: Any, x: Any) -> _Pixels:
        return dataclasses.replace(self, address=self.at(0, y, x))

    def load(self, plane: int, y: Value, x: Value, pixels: int) -> Value:
        return self.k.load(self.at(plane, y, x), self.item, pixels * self.depth)

    def of_plane(self, plane: int, per_channel: Sequence[Value]) -> Sequence[Value]:
        return per_channel[plane : plane + 1] if self.planar else per_channel


def _copy_to_frame(image: _Pixels, frame: _Pixels) -> None:
    """Copies an image to the middle of the zero-bordered frame, in the frame's layout."""
    k, channels = image.k, image.channels
    for y in k.range(image.height):
        for x, pixels in k.runs(image.width, 2 * _PIXELS):
            parts = [image.load(plane, y, x, pixels) for plane in image.planes]
            lanes = range(pixels * channels)
            if frame.planar and not image.planar:
                parts = [parts[0].pick(lanes[c::channels]) for c in frame.planes]
            elif image.planar and not frame.planar:
                spread = [part.pick([lane // channels for lane in lanes]) for part in parts]
                interleaved = spread[0]
                for c in range(1, channels):
                    mask = [lane + len(lanes) * (lane % channels == c) for lane in lanes]
                    interleaved = interleaved.pick(mask, spread[c])
                parts = [interleaved]
            for plane, part in enumerate(parts):
                k.store(frame.at(plane, y, x), part)


def _moments(view: _Pixels, height: int, width: int) -> list[tuple[Value, Value]]:
    """Each channel's mean and mean square over a window. Sums of bytes are exact."""
    k, lanes = view.k, _PIXELS * view.depth
    item = F64 if view.item == F32 else I32 if height * width * 255**2 < 2**32 else I64
    moments = []
    for plane in view.planes:
        sums, squares = (Variable(k.constant(0, item, lanes)) for _ in range(2))
        for y in k.range(height):
            for x, pixels in k.runs(width, _PIXELS):
                run = view.load(plane, y, x, pixels).to(item)
                run = run.pick([min(lane, run.lanes) for lane in range(lanes)], run.like(0))
                sums.add(run)
                squares.add(run * run)
        for c in range(view.depth):
            mean, square = (
                total.get().pick(range(c, lanes, view.depth)).total().to(F64) / (height * width)
                for total in (sums, squares)
            )
            moments.append((mean, square))
    return moments


class _ImageCode:
    """Emits the code for one image."""

    def __init__(
        self, k: Kernel, plan: Plan, row_key: Value, first_draw: int, later: Value, final: bool
    ) -> None:
        self.k, self.plan, self.recipe = k, plan, plan.recipe
        self._row_key, self._first_draw, self._later = row_key, first_draw, later
        line = plan.out_width * (1 if plan.planar_out else plan.channels)
        # Batches outgrow the cache, so output that we will not touch again goes straight past it.
        self._store = k.stream if final and not plan.recipe.cutout and line % 4 == 0 else k.store

    def integer(self, draw: int, limit: int) -> Value:
        return below(hash64(self._row_key, self.k.constant(self._first_draw + draw)), limit)

    def uniform(self, draw: int, low: float, high: float) -> Value:
        return self.integer(draw, 2**24).to(F64) * ((high - low) / 2**24) + low

    def corner(self, shift_draw: int, crop_draw: int, slack: int) -> Value:
        """Where the window starts along one axis, counted from the stored image's edge."""
        pad, shift = self.recipe.pad, self.recipe.shift
        slack += 2 * pad
        crop = slack // 2 if self.plan.centred else self.integer(crop_draw, slack + 1)
        return self.k.constant(shift - pad) + crop - self.integer(shift_draw, 2 * shift + 1)

    def emit(self, stored: Value, scratch: Value, target: Value) -> None:
        k, plan, border = self.k, self.plan, self.plan.border
        item = U8 if plan.dtype == np.uint8 else F32
        image = _Pixels(k, stored, item, plan.channels, plan.planar_in, plan.height, plan.width)
        if plan.needs_frame:
            sides = (plan.height + 2 * border, plan.width + 2 * border)
            frame = _Pixels(k, scratch, item, plan.channels, plan.planar_out, *sides)
            _copy_to_frame(image, frame.moved(border, border))
            image = frame.moved(border, border)
        window = image.moved(
            self.corner(SHIFT_Y, CROP_Y, plan.height - plan.out_height),
            self.corner(SHIFT_X, CROP_X, plan.width - plan.out_width),
        )
        out = _Pixels(
            k, target, F32, plan.channels, plan.planar_out, plan.out_height, plan.out_width
        )
        colours = self.colours(image, window)
        if self.recipe.flip:
            flip = self.integer(FLIP, 2)
            with k.when(flip < 1):
                self.write(window, out, colours, mirrored=False)
            with k.when(k.constant(0) < flip):
                self.write(window, out, colours, mirrored=True)
        else:
            self.write(window, out, colours, mirrored=False)
        if self.recipe.cutout:
            self.cut(out)

    def colours(self, image: _Pixels, window: _Pixels) -> list[list[Value]]:
        """(centres, gains, offsets) by channel: the output is (x - centre) * gain + offset."""
        plan, recipe, zero = self.plan, self.recipe, self.k.constant(0, F64)
        standardize = recipe.normalize == "standardize"
        gain, offsets, centres = zero + 1, [zero] * plan.channels, [zero] * plan.channels
        # LLVM drops the sums that a recipe does not use.
        moments = _moments(window, plan.out_height, plan.out_width)
        if recipe.contrast:
            gain = self.uniform(CONTRAST, *recipe.contrast)
            whole = recipe.contrast_about == "image"
            about = _moments(image, plan.height, plan.width) if whole else moments
            offsets = [mean - mean * gain for mean, _ in about]
        if standardize:  # Brightness cancels.
            means = [m * gain + offset for (m, _), offset in zip(moments, offsets, strict=True)]
            overall = sum(means, zero) / plan.channels
            within = sum((square - m * m for m, square in moments), zero) * gain * gain
            between = sum(((m - overall) * (m - overall) for m in means), zero)
            floor = 1 / (plan.channels * plan.out_height * plan.out_width)
            scale = (zero + 1) / ((within + between) / plan.channels).at_least(floor).sqrt()
            # Centring first keeps float32 accurate on a bright, nearly flat image.
            centres = [m.to(F32).to(F64) for m, _ in moments]
            offsets = [o + c * gain - overall for o, c in zip(offsets, centres, strict=True)]
        else:
            scale = zero + (1 / 255 if recipe.normalize else 1)
            if recipe.brightness:
                brightness = self.uniform(BRIGHTNESS, -recipe.brightness, recipe.brightness)
                offsets = [offset + brightness for offset in offsets]
        mean = np.broadcast_to(recipe.mean or 0.0, plan.channels).tolist()
        std = np.broadcast_to(recipe.std or 1.0, plan.channels).tolist()
        gains = [gain * scale / s for s in std]
        offsets = [(o * scale - m) / s for o, m, s in zip(offsets, mean, std, strict=True)]
        return [[value.to(F32) for value in values] for values in (centres, gains, offsets)]

    def write(
        self, window: _Pixels, out: _Pixels, colours: list[list[Value]], mirrored: bool
    ) -> None:
        k, plan, depth = self.k, self.plan, out.depth
        stored = plan.channels * plan.height * plan.width * plan.dtype.itemsize
        share = -(-min(stored, _PREFETCH_BYTES) // (len(out.planes) * out.height))
        for plane in out.planes:
            for y in k.range(out.height):
                # A later image is fetched a little with each line: all at once stalls the core.
                k.prefetch(self._later + (y + plane * out.height) * share, share)
                for x, pixels in k.runs(out.width, _PIXELS):
                    origin = k.constant(out.width - pixels) - x if mirrored else x
                    run = window.load(plane, y, origin, pixels).to(F32)
                    if mirrored:
                        lanes = np.arange(run.lanes).reshape(pixels, depth)
                        run = run.pick(lanes[::-1].ravel().tolist())
                    centre, gain, offset = (
                        jit.repeat(out.of_plane(plane, values), pixels) for values in colours
                    )
                    self._store(out.at(plane, y, x), (run - centre) * gain + offset)

    def cut(self, out: _Pixels) -> None:
        k, side = self.k, self.recipe.cutout
        top = self.integer(CUTOUT_Y, out.height) - side // 2
        left = self.integer(CUTOUT_X, out.width) - side // 2
        for plane in out.planes:
            for y in k.range((top + side).at_most(out.height), top.at_least(0)):
                for x in k.range((left + side).at_most(out.width), left.at_least(0)):
                    k.store(out.at(plane, y, x), k.constant(0, F32, out.depth))


@jit.once
def compile_plan(plan: Plan, layers: int) -> Compiled:
    """The kernel for `layers` images a row; with two it also writes their clipped sum."""
    out_bytes = plan.output.nbytes

    def body(k: Kernel, *arguments: Value) -> None:
        count, slots, counters, key, scratch, merged = arguments[:6]
        for i in k.range(count):
            offset = k.load(slots + i * 8) * out_bytes
            row_key = hash64(key, k.load(counters + i * 8))
            targets = []
            for layer in range(layers):
                out, table, table_rows, stride, rows = arguments[6 + 5 * layer :][:5]
                later = k.load(rows + (i + 2).at_most(count - 1) * 8)
                row = k.load(rows + i * 8)
                k.require_below(row, table_rows)
                targets.append(out + offset)
                code = _ImageCode(
                    k, plan, row_key, layer * DRAWS_PER_IMAGE, table + later * stride, layers == 1
                )
                code.emit(table + row * stride, scratch, targets[-1])
            if layers == 2:
                for start, lanes in k.runs(out_bytes // 4, 2 * _PIXELS):
                    first, second = (k.load(target + start * 4, F32, lanes) for target in targets)
                    k.store(merged + offset + start * 4, (first + second).at_most(1))

    return Compiled(body, 6 + 5 * layers)


def run_plan(
    plan: Plan,
    layers: Sequence[tuple[np.ndarray, Take]],
    slots: np.ndarray,
    counters: np.ndarray,
    key: int,
    merged: np.ndarray | None = None,
) -> None:
    """For each (out, take) in `layers`, sets `out[slots]` to the recipe's result on those images.

    Row i draws from `key` and `counters[i]`. With two layers, `merged` gets their clipped sum.
    """
    border = 2 * plan.border
    frame = (plan.channels, plan.height + border, plan.width + border)
    scratch = np.zeros(frame if plan.needs_frame else 0, plan.dtype)
    arguments: list[Any] = []
    for out, take in layers:
        table, rows = dense_rows(take)
        if table.dtype != plan.dtype:
            table, rows = table[rows].astype(plan.dtype), np.arange(len(rows))
        assert table[0].size == plan.channels * plan.height * plan.width
        assert out.ctypes.data % 16 == 0
        arguments += [out, table, len(table), table.strides[0], rows]
    kernel = compile_plan(plan, len(layers))
    kernel(len(slots), slots, counters, key, scratch, 0 if merged is None else merged, *arguments)


def draws(plan: Plan, counters: np.ndarray, key: int, layer: int = 0) -> dict[str, np.ndarray]:
    """What `run_plan` draws for each counter, by the name of the recipe's field."""
    recipe, keys = plan.recipe, hash64(key, counters.astype(np.uint64))

    def integer(draw: int, limit: int) -> np.ndarray:
        counter = np.full(len(keys), layer * DRAWS_PER_IMAGE + draw, np.uint64)
        return below(hash64(keys, counter), limit).astype(np.int64)

    def uniform(draw: int, low: float, high: float) -> np.ndarray:
        return integer(draw, 2**24) * ((high - low) / 2**24) + low

    def pair(first: int, limits: Sequence[int]) -> np.ndarray:
        return np.stack([integer(first + axis, limit) for axis, limit in enumerate(limits)], 1)

    sides = np.array([plan.out_height, plan.out_width])
    slack = np.array([plan.height, plan.width]) + 2 * recipe.pad - sides
    found = {
        "shift": pair(SHIFT_Y, [2 * recipe.shift + 1] * 2) - recipe.shift,
        "crop": np.tile(slack // 2, (len(keys), 1))
        if plan.centred
        else pair(CROP_Y, (slack + 1).tolist()),
        "flip": integer(FLIP, 2) == 1,
        "brightness": uniform(BRIGHTNESS, -recipe.brightness, recipe.brightness),
        "contrast": uniform(CONTRAST, *recipe.contrast or (1, 1)),
        "cutout": pair(CUTOUT_Y, sides.tolist()),
    }
    return {name: values for name, values in found.items() if getattr(recipe, name)}
