"""The steps of a recipe: `Feed(source, recipe=[T.RandomResizedCrop(224), T.Normalize()])`.

Image steps have torchvision's names, arguments and distributions. See docs/photos.md.
"""

from towerfeed.inputs.transforms.compose import Compose
from towerfeed.inputs.transforms.photos.arguments import InterpolationMode
from towerfeed.inputs.transforms.photos.geometry import (
    CenterCrop,
    Decode,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from towerfeed.inputs.transforms.photos.normalize import Normalize

__all__ = [
    "CenterCrop",
    "Compose",
    "Decode",
    "InterpolationMode",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
