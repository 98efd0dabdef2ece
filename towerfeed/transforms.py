"""The steps of a recipe: `Feed(source, recipe=[T.RandomResizedCrop(224), T.Normalize()])`.

Image steps have torchvision's names, arguments and distributions. See docs/reference/steps.md.
"""

from towerfeed.inputs.transforms.audio.decode import DecodeAudio
from towerfeed.inputs.transforms.audio.log_mel import LogMel
from towerfeed.inputs.transforms.audio.spec_augment import SpecAugment
from towerfeed.inputs.transforms.images.affine import RandomAffine, RandomRotation
from towerfeed.inputs.transforms.images.arguments import InterpolationMode
from towerfeed.inputs.transforms.images.augment import RandAugment, TrivialAugmentWide
from towerfeed.inputs.transforms.images.buckets import ResizeToBucket
from towerfeed.inputs.transforms.images.compose import (
    Compose,
    RandomApply,
    RandomChoice,
    SanitizeBoundingBoxes,
    Views,
)
from towerfeed.inputs.transforms.images.geometry import (
    CenterCrop,
    Decode,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from towerfeed.inputs.transforms.images.mixing import CutMix, MixUp
from towerfeed.inputs.transforms.images.padding import PadImages
from towerfeed.inputs.transforms.images.pixels import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    Normalize,
    RandomErasing,
    RandomGrayscale,
    RandomPhotometricDistort,
    RandomSolarize,
)
from towerfeed.inputs.transforms.images.scales import (
    RandomIoUCrop,
    RandomShortestSize,
    RandomZoomOut,
    ScaleJitter,
)
from towerfeed.inputs.transforms.sequences.pad import PadSequences
from towerfeed.inputs.transforms.tables.stacking import Hash, Stack
from towerfeed.inputs.transforms.user.map_batch import MapBatch
from towerfeed.inputs.transforms.user.map_rows import MapRows
from towerfeed.inputs.transforms.video.decode import DecodeVideo

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "CutMix",
    "Decode",
    "DecodeAudio",
    "DecodeVideo",
    "GaussianBlur",
    "Grayscale",
    "Hash",
    "InterpolationMode",
    "LogMel",
    "MapBatch",
    "MapRows",
    "MixUp",
    "Normalize",
    "Pad",
    "PadImages",
    "PadSequences",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomPhotometricDistort",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "ResizeToBucket",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "SpecAugment",
    "Stack",
    "TrivialAugmentWide",
    "Views",
]
