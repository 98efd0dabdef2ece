"""Photos with annotations in COCO's JSON."""

import functools

from towerfeed.datasets.detection.annotated import Annotated
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File
from towerfeed.inputs.sources.content import files_key
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Source

MAX_BYTES = 2**34
_WORTH_STORING = 2**21  # bytes of JSON


def from_coco(
    images: storage.PathLike,
    annotations: storage.PathLike,
    masks: bool = False,
    keypoints: bool = False,
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """`image`, `image_id`, `original_size`, and each object's `boxes`, `labels` and `crowd`.

    Rows follow the file's `images`. `labels` are places in `.classes` and `.category_ids`.

    Args:
        images: The folder of the photos.
        annotations: The JSON file.
        masks: Adds `masks`, each object's `segmentation` as JSON, which image steps decode.
        keypoints: Adds `keypoints`, with x, y and visibility.
    """
    parse = optional("towerfeed.datasets.detection.coco_json", "detection").parse
    store = storage_options, download_dir, download_limit
    folder = storage.normalise(storage.located(images, *store), "images").rstrip("/")
    file = File.at(storage.normalise(storage.located(annotations, *store), "annotations"))
    if file.size > MAX_BYTES:
        raise DataError(
            f"{file.path} passes the limit of 16 GiB. Split it, and `concat` the parts."
        )
    options = folder, bool(masks), bool(keypoints)
    key = fingerprint_of(files_key([file]), options) if file.size >= _WORTH_STORING else None
    return Annotated(file.path, folder, functools.partial(parse, file, *options), key)
