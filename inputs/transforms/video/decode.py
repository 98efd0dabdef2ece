"""Turns video files into clips."""

import dataclasses

import numpy as np

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.columns.schema import Column, Role
from towerfeed.inputs.media import video
from towerfeed.inputs.media.containers import Encoded
from towerfeed.inputs.transforms.encoded import EncodedColumn
from towerfeed.inputs.transforms.images.step import ImageStep, Sequential, on_frames
from towerfeed.inputs.transforms.rows import Rows
from towerfeed.inputs.transforms.transform import BindContext, Needs, Step, Transform


@dataclasses.dataclass(frozen=True)
class DecodeVideo(Step):
    """Decodes a clip of the files in `key`, as upright uint8 [frames, height, width, 3].

    It takes every `stride`th frame, from a random start, or in evaluation the central one. A short
    video repeats its last frame. Image steps that follow work on the clip, with one draw for it.
    """

    frames: int
    stride: int = 1
    key: str = "video"

    takes_any_size = True

    def __post_init__(self) -> None:
        limits = {"frames": 2**16, "stride": 2**24}
        vars(self).update({n: integer(n, getattr(self, n), 1, most) for n, most in limits.items()})

    def joined(self, following: Step) -> Step | None:
        return _DecodeThen(self, ()).joined(following)

    def bind(self, context: BindContext) -> Transform:
        return _DecodeThen(self, ()).bind(context)


@dataclasses.dataclass(frozen=True)
class _DecodeThen(Step):
    """Each clip goes through the image steps as it is decoded, so no step holds whole frames."""

    decode: DecodeVideo
    steps: tuple[ImageStep, ...]

    takes_any_size = True

    def joined(self, following: Step) -> Step | None:
        if isinstance(following, ImageStep) and following.takes_any_size:
            return _DecodeThen(self.decode, (*self.steps, following))
        return None

    def bind(self, context: BindContext) -> Transform:
        return _VideoDecoding(self.decode, Sequential(self.steps), context)


class _VideoDecoding(Transform):
    needs = Needs(all_cores=True)

    def __init__(self, step: DecodeVideo, then: ImageStep, context: BindContext) -> None:
        self._step, self._files = step, EncodedColumn(step, step.key, "video", context)
        name = self._files.name
        clips = Column((step.frames, None, None, 3), np.uint8, "HWC", role=Role.VIDEO)
        context = dataclasses.replace(context, schema=context.schema | {name: clips})
        self._then = on_frames(context, name, {name: then}, views=False)
        self.schema = self._then.schema

    def __call__(self, rows: Rows) -> Rows:
        def decode(file: Encoded, share: float) -> tuple[np.ndarray, int]:
            return video.decode(file, self._step.frames, self._step.stride, share, rows.work.empty)

        def clip(row: int) -> np.ndarray:
            frames, starts[row] = decoded(row)
            return frames

        decoded, starts = self._files.decoder(rows, decode), np.full(len(rows), None)
        made = self._then.run(rows, clip)
        rows.note("start", starts)
        return made
