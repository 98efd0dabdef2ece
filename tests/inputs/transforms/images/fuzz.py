"""python -m tests.inputs.transforms.images.fuzz SEED ROUNDS

Runs the colour, blur, warp and mixing kernels between pages that may not be touched, so a stray
read or write kills the process. Each result must be the one that ordinary memory gives.
"""

import collections
import copy
import ctypes
import sys

import ml_dtypes
import numpy as np

from tests.inputs.pictures.fuzz import Guarded
from towerfeed import Feed, from_arrays
from towerfeed import transforms as T
from towerfeed.inputs.pictures import fused
from towerfeed.inputs.runtime import builder
from towerfeed.inputs.transforms.images import kernels, mixing

PIXELS, SCRATCH, ORDERS, *TERMS = (Guarded() for _ in range(5))
NAMES = {code: name for name, code in kernels._CODES.items()}
COUNTS = collections.Counter()
call, move, scratch = kernels.KernelStage.__call__, kernels.KernelStage.move, fused.scratch


def guarded(function, at_end, *arguments):
    def exactly(size):
        memory = SCRATCH.take(size, at_end)
        memory[:] = 0xFF if at_end else 0x7F  # No result may depend on what it held.
        return fused.Scratch(memory)

    fused.scratch = exactly
    try:
        return function(*arguments)
    finally:
        fused.scratch = scratch


def alone(stage, row, order, at_end):
    """A stage of one order for one row, with all that the order points to between guards."""
    one, order, name = copy.copy(stage), order.copy(), NAMES[order[0]]
    pointers = {7: stage._channels} if name in kernels._WARPS else {}
    if name == "blur":
        pointers = {word: 4 * (int(order[word - 1]) + 1) for word in (2, 4)}
    for room, (word, size) in zip(TERMS, pointers.items(), strict=False):
        held = np.frombuffer(ctypes.string_at(int(order[word]), size), np.uint8)
        order[word] = room.copy(held, at_end).ctypes.data
    one._calls, one._sizes = ORDERS.copy(order[None, None], at_end), stage._sizes[row : row + 1]
    one._scratch = int(kernels.scratch_bytes(*stage._sizes[row], stage._channels))
    COUNTS[name] += 1
    return one


def checked_call(stage, images, run, failures):
    before = [image.copy() for image in images]
    images = call(stage, images, run, failures)
    for row, (image, right) in enumerate(zip(before, images, strict=True), run.start):
        for at_end in (True, False):
            placed = PIXELS.copy(image, at_end)
            for order in filter(lambda order: order[0], stage._calls[row]):
                guarded(call, at_end, alone(stage, row, order, at_end), [placed], slice(1), {})
            assert np.array_equal(placed, right)
    return images


def checked_move(stage, mask, *row):
    right = move(stage, mask, *row)
    for at_end in (True, False):

        class Placed(np.ndarray):
            def copy(self, at_end=at_end):
                COUNTS["mask"] += 1
                return PIXELS.copy(np.array(self), at_end).view(type(self))

        assert np.array_equal(guarded(move, at_end, stage, mask.view(Placed), *row), right)
    return right


def blend(rng):
    dtype = np.dtype(rng.choice([np.uint8, np.float32, np.float16, ml_dtypes.bfloat16]))
    right = rng.integers(0, 256, (2, rng.integers(1, 100))).astype(dtype)
    placed = PIXELS.copy(right, rng.random() < 0.5)
    for images in (right, placed):
        kernel = mixing._blend_kernel(dtype)
        kernel(images, images[0].size, np.int64([[0, 1]]), np.float32([0.3]), 1)
    assert np.array_equal(placed, right)
    COUNTS["mixup"] += 1


def main(seed, rounds):
    rng = np.random.default_rng(int(seed))
    builder.cores = lambda: 1
    kernels.KernelStage.__call__, kernels.KernelStage.move = checked_call, checked_move
    for _ in range(int(rounds)):
        size = [int(rng.integers(1, rng.choice([4, 40, 150]))) for _ in range(2)]
        kernel = [int(rng.choice([1, 3, 23, 511])) for _ in range(2)]
        steps = [
            T.ColorJitter(0.9, 0.9, 0.9, 0.5),
            T.RandomPhotometricDistort(),
            T.RandAugment.timm("rand-n3-mstd101-mmax30", fill=9),
            T.GaussianBlur(kernel, (0.1, 99)),
            T.RandAugment(4, rng.integers(31), fill=9),
            *(T.TrivialAugmentWide(interpolation=kind) for kind in ("bilinear", "bicubic")),
        ]
        columns = {
            "image": rng.integers(0, 256, (4, *size, rng.choice([1, 3])), np.uint8),
            "parts": rng.integers(0, 256, (4, *size)).astype(rng.choice(["u1", "i4"])),
        }
        source, recipe = from_arrays(columns, layout="HWC"), T.Compose(steps, masks="parts")
        Feed(source, 4, seed=int(rng.integers(2**32)), recipe=recipe).explain(0)
        blend(rng)
    print(*sorted(COUNTS))


if __name__ == "__main__":
    main(*sys.argv[1:])
