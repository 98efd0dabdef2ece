"""MixUp and CutMix. Two partners share their draws, and each mixes with the other."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Column, Role, Schema, describe
from towerfeed.inputs.native import jit
from towerfeed.inputs.native.jit import F32, I16, I32, U8, Kernel, Value
from towerfeed.inputs.pictures import levels
from towerfeed.inputs.transforms.draws import Draws, below
from towerfeed.inputs.transforms.images import arguments
from towerfeed.inputs.transforms.images.clips import frame_of, is_clip
from towerfeed.inputs.transforms.images.followers import refuse_followers
from towerfeed.inputs.transforms.images.kernels import LANES, floats
from towerfeed.inputs.transforms.images.masks import masks_of, warn_of_unnamed
from towerfeed.inputs.transforms.images.spec import ImageSpec, image_of
from towerfeed.inputs.transforms.images.step import ImageStep, spread
from towerfeed.inputs.transforms.rows import Rows, partner_positions
from towerfeed.inputs.transforms.transform import BindContext, Needs, Transform

_MOST_CLASSES = 2**24


def _from_float16(bits: Value) -> Value:
    bits = bits.to(I32)
    size = ((bits & 0x7FFF) << 13).view(F32, bits.lanes) * 2.0**112
    return (size.view(I32, bits.lanes) | ((bits & 0x8000) << 16)).view(F32, bits.lanes)


# How each type is held, made float32, and made itself again.
_TYPES: dict[str, tuple[Any, Callable[[Value], Value], Callable[[Value], Value]]] = {
    "uint8": (U8, floats, lambda value: (value + 0.5).to(I32).to(U8)),
    "float32": (F32, lambda value: value, lambda value: value),
    "float16": (I16, _from_float16, levels.to_float16),
    "bfloat16": (I16, lambda bits: (bits.to(I32) << 16).view(F32, bits.lanes), levels.to_bfloat16),
}


@jit.compiled(5, exact=True)
def _blend_kernel(dtype: np.dtype, k: Kernel, *arguments: Value) -> None:
    images, size, pairs, shares, count = arguments
    item, widen, narrow = _TYPES[dtype.name]
    for pair in k.range(count):
        starts = [images + row * size * dtype.itemsize for row in k.fields(pairs + pair * 16, 2)]
        own = k.load(shares + pair * 4, F32)
        for at, lanes in k.vectors(size, LANES):
            places = [start + at * dtype.itemsize for start in starts]
            both = [widen(k.load(place, item, lanes)) for place in places]
            for place, one, other in zip(places, both, both[::-1], strict=True):
                k.store(place, narrow(one * own + other * (own.like(1) - own)))


class _Pairs(Draws):
    """Rows that are being mixed, in place.

    Attributes:
        planes: The image and its masks, each with height and width as axes 1 and 2.
    """

    def __init__(self, rows: Rows, mixing: "Mixing", labels: np.ndarray) -> None:
        firsts = np.minimum(rows.positions, partner_positions(rows.positions, rows.work.lanes))
        super().__init__(rows, mixing.seen, "", firsts)
        self.images, self._labels, self._partners = rows[mixing.name], labels, rows.partners()
        self.planes = [np.moveaxis(rows[n], (at, at + 1), (1, 2)) for n, at in mixing.axes.items()]

    def mix(
        self, name: str, on: np.ndarray, own: np.ndarray, images: Callable[[np.ndarray], None]
    ) -> np.ndarray:
        """Keeps the share `own` of each label, and calls `images` on runs of pairs, [n, 2]."""
        places = np.arange(len(on))
        on = on & (self._partners != places)
        share = np.where(on, own, 1).astype(np.float32)[:, None]
        others = self._labels[self._partners]
        others *= 1 - share
        self._labels *= share
        self._labels += others
        pairs = np.stack([places, self._partners], 1)[on & (places < self._partners)]
        pixels = self.planes[0].shape[1] * self.planes[0].shape[2]
        spread(self.rows.work, lambda start, stop: images(pairs[start:stop]), len(pairs), pixels)
        self.note("partner", on, lambda: self.rows["index"][self._partners])
        self.note(name, on, lambda: own)
        return on


@dataclasses.dataclass(frozen=True)
class _Mix(ImageStep):
    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: str = "default"

    def __post_init__(self) -> None:
        arguments.store(self, alpha=arguments.number("alpha", self.alpha, 1e-6, 1e6))
        if self.num_classes is not None:
            classes = integer("num_classes", self.num_classes, 1, _MOST_CLASSES)
            arguments.store(self, num_classes=classes)
        if not isinstance(self.labels_getter, str):
            raise ValueError(f"labels_getter must name a column, not be {self.labels_getter!r}.")

    takes_any_size = False

    def bind(self, context: BindContext) -> Transform:
        return Mixing(self, context)

    def _share(self, draws: np.ndarray) -> np.ndarray:
        """Beta(alpha, alpha) from two uniform draws, through the polar form of Student's t."""
        inner, cos = draws[:, 0] ** (1 / self.alpha), np.cos(2 * np.pi * draws[:, 1])
        reach = cos * np.sqrt(1 - inner)
        return (0.5 + 0.5 * reach / np.sqrt(inner + reach**2)).clip(0, 1)


@dataclasses.dataclass(frozen=True)
class MixUp(_Mix):
    """Blends each image and its label with its partner's. It keeps a Beta(alpha, alpha) share.

    `label`, or the column that `labels_getter` names, becomes float32 [num_classes].
    """

    def plan(self, job: _Pairs, on: np.ndarray) -> None:
        own, images = self._share(job.draw(self, 2)), job.images
        shares, blend = own.astype(np.float32), _blend_kernel(images.dtype)

        def mix(pairs: np.ndarray) -> None:
            blend(images, images[0].size, pairs, shares[pairs[:, 0]], len(pairs))

        job.mix("mixup", on, own, mix)


@dataclasses.dataclass(frozen=True)
class CutMix(_Mix):
    """Swaps a random box between partners, in masks too, and mixes labels by the areas.

    `label`, or the column that `labels_getter` names, becomes float32 [num_classes].
    """

    def plan(self, job: _Pairs, on: np.ndarray) -> None:
        draws, size = job.draw(self, 4), np.array(job.planes[0].shape[1:3])
        half = (0.5 * np.sqrt(1 - self._share(draws))[:, None] * size).astype(np.int64)
        centre = below(draws[:, 2:], size)
        first, last = np.maximum(0, centre - half), np.minimum(size, centre + half)
        boxes = np.hstack([first, last]).tolist()

        def swap(pairs: np.ndarray) -> None:
            for one, other in pairs.tolist():
                top, left, bottom, right = boxes[one]
                for planes in job.planes:
                    box = planes[:, top:bottom, left:right]
                    kept = box[one].copy("K")
                    box[one], box[other] = box[other], kept

        mixed = job.mix("cutmix", on, 1 - (last - first).prod(1) / size.prod(), swap)
        job.note("box", mixed, lambda: np.hstack([first, last - first]))


def _labels(step: _Mix, schema: Schema) -> tuple[str, int]:
    name, label = type(step).__name__, step.labels_getter
    if label == "default":
        label = column_with(schema, Role.LABEL) or "label"
    if label not in schema:
        raise ValueError(
            f"{name} mixes {label!r}, but the columns are {describe(schema)}. Say which holds the "
            "labels, with labels_getter='name'."
        )
    column, classes = schema[label], step.num_classes
    if column.shape in ((), (1,)) and column.dtype.kind in "biu" and classes:
        return label, classes
    dense = len(column.shape) == 1 and column.nbytes and not column.is_text
    if dense and classes in (None, column.shape[0]):
        return label, column.shape[0]
    raise ValueError(
        f"{name} takes integer labels with num_classes, or a row of num_classes numbers, but "
        f"{label!r} has rows of {column} and num_classes is {classes}."
    )


class Mixing(Transform):
    """Runs a MixUp or CutMix, or a RandomApply or RandomChoice of those.

    Attributes:
        axes: For the image and its masks, the axis of a batch along which their height lies.
    """

    def __init__(self, step: ImageStep, context: BindContext) -> None:
        mixes = [inner for inner in step.walk() if isinstance(inner, _Mix)]
        name, schema = image_of(context), context.schema
        remedy = "It mixes only labels of whole images. Drop the step, or the column."
        refuse_followers(context, name, type(mixes[0]).__name__, remedy)
        spec = ImageSpec.of(name, frame_of(schema[name]))
        if spec.size is None or spec.dtype.name not in _TYPES:
            raise ValueError(
                f"Mixing takes images of one size, in one of {tuple(_TYPES)}, but {name!r} has "
                f"rows of {schema[name]}. Convert arrays to one of those, and put it after "
                "RandomResizedCrop if the images are files."
            )
        if not context.evaluate and any(isinstance(mix, CutMix) for mix in mixes):
            warn_of_unnamed(context, name, spec.size)
        masks = masks_of(context, name, spec.size)
        if masks and any(isinstance(mix, MixUp) for mix in mixes):
            raise ValueError("MixUp cannot blend masks. Use CutMix, or put it outside the Compose.")
        if any(schema[mask.name].is_text for mask in masks):
            raise ValueError("CutMix takes decoded masks. Put it after a crop in the same Compose.")
        if len({(mix.labels_getter, mix.num_classes) for mix in mixes}) > 1:
            raise ValueError("Steps that mix must have the same num_classes and labels_getter.")
        self._label, classes = _labels(mixes[0], schema)
        self.schema = schema | {self._label: Column((classes,), np.float32)}
        self.name, self.seen = name, step.count_in(context)
        layouts = {name: spec.layout} | {mask.name: mask.layout for mask in masks}
        self.axes = {n: 1 + is_clip(schema[n]) + (own == "CHW") for n, own in layouts.items()}
        self._step = None if context.evaluate else step
        self.needs = Needs(partners=not context.evaluate)

    def __call__(self, rows: Rows) -> Rows:
        given, [classes] = rows[self._label], self.schema[self._label].shape
        labels = rows.work.empty((len(rows), classes), np.float32)
        if given.shape[1:] == (1,) and classes > 1:
            given = given[:, 0]
        if given.ndim == 2:
            labels[:] = given
            if given.dtype.kind in "iu" and given.max() > 1:
                row = given.max(1).argmax()
                raise DataError(
                    f"The label of {rows.describe(row)} holds {given.max()}, but "
                    "a row of integers must be 0s and 1s. For one class number a row, pass "
                    "num_classes. For values to blend as they are, store floats."
                )
        elif len(wrong := np.flatnonzero((given < 0) | (given >= classes))):
            raise DataError(
                f"The label of {rows.describe(wrong[0])} is {given[wrong[0]]}, "
                f"outside 0 to {classes - 1}. Correct it, or raise num_classes."
            )
        else:
            labels.fill(0)
            labels[np.arange(len(rows)), given.astype(np.intp)] = 1
        if self._step is not None:
            rows = rows.replace({n: np.require(rows[n], None, ["C", "W"]) for n in self.axes})
            self._step.plan(_Pairs(rows, self, labels), np.ones(len(rows), bool))
        return rows.replace({self._label: labels})
