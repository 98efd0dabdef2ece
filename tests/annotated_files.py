"""Small sets of photos with COCO's, YOLO's or VOC's annotations."""

import io
import json

from PIL import Image

from tests.builders import save

SIZES = [(20, 40), (30, 24), (16, 16)]
POINTS = ["nose", "left_eye", "right_eye"]
RIGHT = {
    "image_id": [30, 7, 12],
    "original_size": [list(size) for size in SIZES],
    "boxes": [[[8, 4, 24, 16], [0, 0, 2.5, 3]], [], [[2, 4, 10, 12]]],
    "labels": [[2, 0], [], [1]],
    "crowd": [[False, False], [], [True]],
    "keypoints": [[[[9, 5, 2], [10, 6, 1], [0, 0, 0]], [[0, 0, 0]] * 3], [], [[[0, 0, 0]] * 3]],
}


def photo(path, size=SIZES[0], orientation=1):
    """`size` is the height and width as stored."""
    (exif := Image.Exif())[0x0112] = orientation
    Image.new("RGB", size[::-1], "teal").save(file := io.BytesIO(), "JPEG", exif=exif)
    return save(path, file.getvalue())


def document():
    """The fixtures hold these rows, so they must stay as they are."""
    images = [
        {"id": own, "file_name": f"{own}.jpg", "height": height, "width": width}
        for own, (height, width) in zip(RIGHT["image_id"], SIZES, strict=True)
    ]
    runs = {"size": [16, 16], "counts": [36, *[8] * 15, 100]}
    polygons = [[8, 4, 16, 4, 16, 16, 8, 16], [16, 4, 24, 4, 24, 16, 16, 16]]
    objects = [
        {"image_id": 12, "category_id": 5, "bbox": [2, 4, 8, 8], "segmentation": runs},
        {"image_id": 30, "category_id": 10, "bbox": [8, 4, 16, 12], "segmentation": polygons},
        {"image_id": 30, "category_id": 2, "bbox": [0, 0, 2.5, 3]},
    ]
    objects[0]["iscrowd"], objects[1]["keypoints"] = 1, [9, 5, 2, 10, 6, 1, 0, 0, 0]
    objects[2]["segmentation"] = [[0, 0, 2.5, 0, 2.5, 3]]
    return {
        "images": images,
        "annotations": [each | {"id": 100 + at} for at, each in enumerate(objects)],
        "categories": [
            {"id": 10, "name": "cat", "keypoints": POINTS},
            {"id": 2, "name": "zebra"},
            {"id": 5, "name": "b\xe9e"},
        ],
    }


def write_coco(folder, edit=lambda document: None):
    """The two paths that from_coco takes."""
    for own, size in zip(RIGHT["image_id"], SIZES, strict=True):
        photo(folder / f"photos/{own}.jpg", size)
    edit(content := document())
    save(folder / "objects.json", json.dumps(content).encode())
    return folder / "photos", folder / "objects.json"


def voc_xml(*objects, size=SIZES[0], extra=""):
    """Each object is a name and four corners."""
    form = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    listed = "".join(
        f"<object>{extra}<name>{name}</name><bndbox>{form.format(*box)}</bndbox></object>"
        for name, *box in objects
    )
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>{sides}{listed}</annotation>".encode()


def write_files(folder, files):
    """`files` is {name: text or bytes}. None makes a photo."""
    for name, content in files.items():
        if content is None:
            photo(folder / name)
        else:
            save(folder / name, content.encode() if isinstance(content, str) else content)
    return folder
