"""The columns of a step that can be drawn, and their rows as colours."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.limits import MAX_CHANNELS
from towerfeed.inputs.columns.roles import (
    OBJECT_ROLES,
    named_as_mask,
    stored_layout,
    with_released_roles,
)
from towerfeed.inputs.columns.schema import Batch, Column, Lengths, Role
from towerfeed.inputs.pictures import picture
from towerfeed.inputs.pictures.picture import holds_pictures
from towerfeed.inputs.runtime.schedule import Schedule
from towerfeed.inputs.transforms.images.masks import FILL
from towerfeed.inputs.transforms.small.kernel import Plan

_LONGEST_SIDE = 512  # Larger pictures are thinned, since a figure keeps them all.
_LEAST_SIDE = 8  # of a matrix with no telling name, for it to count as a grey image
_MOST_PLANES = 4


def roles_of(batch: Batch, schedule: Schedule) -> dict[str, Role | None]:
    """The role of each key, also of those that `feed.map` has added."""
    columns = {name: schedule.schema.get(name) or Column((), object) for name in batch}
    return {name: column.role for name, column in with_released_roles(columns).items()}


def panels(batch: Batch, schedule: Schedule, real: np.ndarray) -> dict[str, list[Any]]:
    """By column, pictures [height, width, 3] from 0 to 1, with None for an unreadable one.

    Images come first, then masks, laid over their image. Rows that are not `real` are black.
    """
    found, spectra, roles = dict[str, list[Any]](), {}, roles_of(batch, schedule)
    for name, values in batch.items():
        repeats = name in schedule.chain.aliases or roles[name] is Role.RECONSTRUCTION
        if roles[name] in OBJECT_ROLES or (repeats and Role.IMAGE in roles.values()):
            continue
        if roles[name] is Role.SPECTROGRAM:
            spectra[name] = _spectrograms(values, schedule.schema[name], real)
        elif roles[name] is Role.VIDEO and np.ndim(values) == 5:
            found[name] = [_strip(clip, schedule.schema[name].layout) for clip in values]
        elif holds_pictures(values[real] if isinstance(values, np.ndarray) else None):
            found[name] = [_decoded(data, named_as_mask(name)) for data in values.tolist()]
        elif (arrays := _channels_last(name, values, schedule)) is not None:
            found[name] = list(arrays)
    flat = [name for name in found if np.ndim(batch[name]) == 3 and roles[name] is not Role.IMAGE]
    certain = [name for name in found if name not in flat and not named_as_mask(name)]
    sizes = {_size(found[name]) for name in certain}
    for name in flat:
        if not named_as_mask(name) and not (
            _size(found[name]) in sizes if certain else min(_size(found[name])) >= _LEAST_SIDE
        ):
            del found[name]
    masks = [name for name in found if name not in certain and _holds_classes(found[name])]
    masks = [name for name in masks if certain or named_as_mask(name)]
    images = {n: _colours(found[n], real, schedule) for n in found if n not in masks}
    shown = dict(images)
    for name in masks:
        owner = next((n for n in images if name.startswith(f"{n}_")), next(iter(images), ""))
        behind = images.get(owner, [None] * len(real))
        shown[name] = list(map(_overlay, found[name], behind))
    return shown | spectra


def _strip(clip: np.ndarray, layout: str | None) -> np.ndarray:
    """Its first and last frames, and some between, side by side."""
    frames = clip[np.unique(np.linspace(0, len(clip) - 1, _MOST_PLANES).round().astype(int))]
    return np.hstack([thinned(np.moveaxis(f, 0, 2) if layout == "CHW" else f) for f in frames])


def _spectrograms(values: Any, column: Column, real: np.ndarray) -> list[np.ndarray]:
    """Time runs to the right, on one scale for all rows, and the lowest band is at the bottom."""
    by_time = column.ragged or column.lengths is Lengths.PADDED
    rows = [np.asarray(row.T if by_time else row, np.float32)[::-1] for row in values]
    levels = np.concatenate(
        [row.ravel() for row in itertools.compress(rows, real)] or [rows[0].ravel()]
    )
    low, high = np.nanpercentile(levels, [1, 100]) if len(levels) else (0, 1)
    longest, colour = max(row.shape[1] for row in rows), optional("matplotlib", "show").colormaps
    places, pictures = np.arange(_LONGEST_SIDE) * longest // _LONGEST_SIDE, []
    for row, is_real in zip(rows, real, strict=True):
        bands = np.arange(_LONGEST_SIDE // 4) * len(row) // (_LONGEST_SIDE // 4)
        own = row[bands][:, places[places < row.shape[1] * is_real]]
        pictures.append(canvas := np.zeros((len(bands), len(places), 3), np.float32))
        canvas[:, : own.shape[1]] = colour["viridis"]((own - low) / (high - low or 1))[..., :3]
    return pictures


def _first(arrays: list[Any]) -> np.ndarray:
    return next((array for array in arrays if array is not None), np.zeros((1, 1, 1)))


def _size(arrays: list[Any]) -> tuple[int, ...]:
    return _first(arrays).shape[:2]


def _holds_classes(arrays: list[Any]) -> bool:
    return _first(arrays).shape[2] == 1 and _first(arrays).dtype.kind in "biu"


def thinned(image: np.ndarray) -> np.ndarray:
    step = -(-max(image.shape[:2]) // _LONGEST_SIDE)
    return image[::step, ::step].copy()


def _decoded(data: bytes, is_mask: bool) -> np.ndarray | None:
    for decode in (picture.decode_mask, picture.decode)[not is_mask :]:
        try:
            return thinned(np.atleast_3d(decode(data)))
        except picture.Unreadable:
            continue
    return None


def _plans(schedule: Schedule) -> list[Plan]:
    """Those of the chain's Recipes, also inside the capsule keys."""
    transforms = [getattr(each, "recipe_transform", each) for each in schedule.chain.transforms]
    return [plan for each in transforms if isinstance(plan := getattr(each, "plan", None), Plan)]


def _channels_last(name: str, values: Any, schedule: Schedule) -> Iterator[np.ndarray] | None:
    # Kind "V" is bfloat16.
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biufV" or not values.size:
        return None
    column, shape = schedule.schema.get(name), values.shape[1:]
    for plan in _plans(schedule):
        if plan.recipe.layout == "flat" and column == plan.output and shape == column.shape:
            shape = (plan.out_height, plan.out_width, plan.channels)
            return map(thinned, values.reshape(-1, *shape))
    if len(shape) == 2:
        return map(thinned, values[..., None])
    if len(shape) != 3 or min(shape[0], shape[2]) > MAX_CHANNELS:
        return None
    layout = stored_layout(column if column and column.shape == shape else Column(shape, np.uint8))
    first = layout == "CHW" if layout else shape[0] < shape[2]
    return map(thinned, np.moveaxis(values, 1, 3) if first else values)


def _normalisations(recipe: Any) -> Iterator[tuple[Any, Any]]:
    """(mean, std) of each Normalize in a recipe's description."""
    if isinstance(recipe, dict) and isinstance(given := recipe.get("Normalize"), dict):
        yield given.get("mean", 0), given.get("std", 1)
    elif isinstance(recipe, (dict, list)):
        for part in recipe.values() if isinstance(recipe, dict) else recipe:
            yield from _normalisations(part)


def _scale(pixels: np.ndarray, schedule: Schedule) -> tuple[Any, Any]:
    """The (offset, factor) that brings [pixels, channels] to between 0 and 1.

    It undoes the recipe's own mean and std if that works, and else stretches the whole step.
    """
    if pixels.dtype == np.uint8:
        return 0, 1 / 255
    pixels = pixels.astype(np.float64)
    pixels = pixels[np.isfinite(pixels).all(1)]
    if not len(pixels):
        return 0, 1
    known = list(_normalisations(schedule.chain.identity))
    scaled = [plan.recipe for plan in _plans(schedule) if plan.recipe.normalize == "scale"]
    for mean, std in [*known, *((each.mean or 0, each.std or 1) for each in scaled), (0, 1)]:
        if {np.size(mean), np.size(std)} <= {1, pixels.shape[1]}:
            inside = abs(pixels * std + mean - 0.5) < 0.52
            if inside.mean() > 0.9:  # Erasing and brightness go a little outside.
                return np.array(mean), np.array(std)
    factor = 1 / (np.ptp(pixels) or 1)
    return -pixels.min() * factor, factor


def _colours(arrays: list[Any], real: np.ndarray, schedule: Schedule) -> list[np.ndarray | None]:
    first = _first(arrays)
    sample = first[0] if first.dtype == np.uint8 else np.stack(arrays)[real]
    offset, factor = _scale(sample.reshape(-1, first.shape[2]), schedule)

    def colours(image: np.ndarray, is_real: bool) -> np.ndarray:
        image = np.nan_to_num(image.astype(np.float32) * factor + offset).clip(0, 1) * is_real
        if image.shape[2] != 3:  # such as a stereo pair, whose planes go side by side
            image = np.hstack(list(image.transpose(2, 0, 1)[:_MOST_PLANES]))[..., None].repeat(3, 2)
        return image.astype(np.float32)

    return [None if a is None else colours(a, ok) for a, ok in zip(arrays, real, strict=True)]


def class_colours(numbers: np.ndarray) -> np.ndarray:
    """[..., 3] for [..., 1]. Neighbouring numbers get distant hues."""
    return (abs((numbers * 0.618 % 1 * 6 + [0, 4, 2]) % 6 - 3) - 1).clip(0, 1)


def _overlay(mask: np.ndarray | None, image: np.ndarray | None) -> np.ndarray | None:
    """Class 0 is black and the fill is white. Each other class has its own colour."""
    if mask is None:
        return None
    classes = mask.astype(np.int64)
    colours = np.where(classes == 0, 0, np.where(classes == FILL, 1, class_colours(classes)))
    fits = image is not None and image.shape == colours.shape
    return (0.6 * colours + 0.4 * image if fits else colours).astype(np.float32)  # type: ignore[operator]
