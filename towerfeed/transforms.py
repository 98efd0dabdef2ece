"""The steps of a recipe: `Feed(source, recipe=[T.RandomResizedCrop(224), T.Normalize()])`.

Image steps have torchvision's names, arguments and distributions. See docs/photos.md.
"""

from towerfeed.inputs.transforms.compose import Compose
from towerfeed.inputs.transforms.map_rows import MapRows
from towerfeed.inputs.transforms.photos.arguments import InterpolationMode
from towerfeed.inputs.transforms.photos.augment import RandAugment, TrivialAugmentWide
from towerfeed.inputs.transforms.photos.chance import RandomApply, RandomChoice
from towerfeed.inputs.transforms.photos.colour import ColorJitter, GaussianBlur, RandomGrayscale
from towerfeed.inputs.transforms.photos.erasing import RandomErasing
from towerfeed.inputs.transforms.photos.geometry import (
    CenterCrop,
    Decode,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from towerfeed.inputs.transforms.photos.mixing import CutMix, MixUp
from towerfeed.inputs.transforms.photos.normalize import Normalize
from towerfeed.inputs.transforms.photos.views import Views
from towerfeed.inputs.transforms.sequences import PadSequences

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "CutMix",
    "Decode",
    "GaussianBlur",
    "InterpolationMode",
    "MapRows",
    "MixUp",
    "Normalize",
    "PadSequences",
    "RandAugment",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "TrivialAugmentWide",
    "Views",
]
