"""Prints a batch of a modern recipe, of several views of each photo, or of photos with their masks.

python examples/photo_recipes.py --recipe=modern --photos=D/train
python examples/photo_recipes.py --recipe=views --photos=D/unlabelled
python examples/photo_recipes.py --recipe=dino --photos=D/unlabelled
python examples/photo_recipes.py --recipe=segmentation --photos=D/images --masks=D/masks
"""

from typing import Any

from absl import flags

import towerfeed
from towerfeed import transforms as T
from towerfeed.flags import program

PHOTOS = flags.DEFINE_string("photos", None, "The folder of photos.", required=True)
MASKS = flags.DEFINE_string("masks", None, "For segmentation, masks named as the photos are.")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def modern(photos: Any) -> Any:
    if not photos.classes:
        raise ValueError("Mixing needs labels. Give --photos one sub-folder for each class.")
    classes = len(photos.classes)
    return [
        T.RandomResizedCrop(224, interpolation="bicubic"),
        T.RandomHorizontalFlip(),
        T.RandAugment(),
        T.Normalize(MEAN, STD, dtype="bfloat16", layout="CHW"),
        T.RandomErasing(0.25),
        T.RandomChoice([T.MixUp(0.2, classes), T.CutMix(1.0, classes)]),
    ]


def views(photos: Any) -> Any:
    view = [
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        T.RandomGrayscale(0.2),
        T.RandomApply([T.GaussianBlur(23)]),
        T.Normalize(MEAN, STD),
    ]
    return T.Views(first=view, second=view)


def dino(photos: Any) -> Any:
    def view(size: int, scale: tuple[float, float], blur: float, *more: Any) -> Any:
        return [
            T.RandomResizedCrop(size, scale, interpolation="bicubic"),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(23)], p=blur),
            *more,
            T.Normalize(MEAN, STD),
        ]

    return T.Views(
        global_0=view(224, (0.4, 1), 1.0),
        global_1=view(224, (0.4, 1), 0.1, T.RandomSolarize(128, p=0.2)),
        **{f"local_{n}": view(96, (0.05, 0.4), 0.5) for n in range(8)},
    )


def segmentation(photos: Any) -> Any:
    steps = [
        T.RandomResizedCrop(480, (0.25, 1)),
        T.RandomHorizontalFlip(),
        T.Normalize(MEAN, STD),
    ]
    return T.Compose(steps, masks=["segmentation"])


RECIPES = {recipe.__name__: recipe for recipe in (modern, views, dino, segmentation)}
RECIPE = flags.DEFINE_enum("recipe", "modern", list(RECIPES), "What to show.")


def main() -> None:
    photos = towerfeed.from_images(PHOTOS.value, masks=MASKS.value)
    feed = towerfeed.Feed(photos, 8, seed=1, recipe=RECIPES[RECIPE.value](photos))
    for name, values in next(feed.numpy()).items():
        print(name, values.dtype, values.shape)
    print("The first row:", feed.explain(0)[0])


if __name__ == "__main__":
    program.run(main, __doc__)
