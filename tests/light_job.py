"""A PyTorch user's work where TensorFlow cannot be imported: light_job.py FOLDER.

`make light` runs it in a real light install, which has no pytest.
"""

import importlib.util
import os
import pydoc
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import towerfeed
from towerfeed import transforms as T

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def python(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def trains_on_converted_digits():
    python(EXAMPLES / "synthetic_digits.py", "raw")
    python("-m", "towerfeed.datasets.mnist", "--data_dir=raw", "--output_dir=digits")
    train, test = (towerfeed.load("mnist", split, "digits", seed=1) for split in ("train", "test"))
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    model, loader = torch.nn.Sequential(*layers), train.torch()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    while loader.step < 300:
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["images"]), batch["labels"]).backward()
            optimizer.step()
    hits = sum((model(b["images"]).argmax(1) == b["recons_label"]).sum() for b in test.torch())
    assert hits / test.num_examples > 0.7, hits
    towerfeed.Checkpoint("run", train, model).save(loader.step)
    assert towerfeed.Checkpoint("run", train, model).step == loader.step


def feeds_photos_from_files_and_records():
    for row, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 40, 50, 3), "u1")):
        os.makedirs(f"photos/{row % 2}", exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{row % 2}/{row}.jpg")
    towerfeed.write_records(towerfeed.from_images("photos"), "records")
    one, two = (
        next(iter(towerfeed.Feed(source, 6, evaluate=True, recipe=T.CenterCrop(32)).torch()))
        for source in (towerfeed.from_images("photos"), towerfeed.from_records("records"))
    )
    assert one["image"].shape == (6, 32, 32, 3) and torch.equal(one["image"], two["image"])


def runs_the_commands():
    for line, words in {
        "info records": "6 rows",
        "verify --data_dir=digits": "records",
        "index photos": "needs no index",
        "bench --data_dir=digits --seconds=0.01": "feed.numpy()",
        "check --seconds=0.01": "torch       ok on",
    }.items():
        assert words in (out := python("-m", "towerfeed", *line.split())), out
    assert "tensorflow  not installed" in out


def says_what_to_install():
    feed = towerfeed.load("mnist", "test", "digits")
    Path("dataset_info.json").write_text("{}")
    for call in (
        *(feed.dataset, feed.towers, feed.keras, feed.map(lambda batch, _: batch).numpy),
        lambda: feed.distribute(None),
        lambda: towerfeed.fit(None, feed),
        lambda: towerfeed.get_features("test", 8, 0, "digits", 1, "mnist"),
        lambda: towerfeed.from_tfds(".", "test"),
        lambda: towerfeed.from_records("ram://records"),
    ):
        try:
            call()
        except ImportError as error:
            assert "`tensorflow` extra" in str(error) and "Run: pip install '" in str(error), error
        else:
            raise AssertionError(f"{call} did without TensorFlow")
    exec("from towerfeed import *", {})
    assert "from_parquet" in pydoc.plain(pydoc.render_doc(towerfeed))


if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ("tensorflow", "keras", "tensorflow_datasets")))
    os.chdir(sys.argv[1])
    os.environ["TOWERFEED_CACHE"] = os.path.abspath("cache")
    trains_on_converted_digits()
    feeds_photos_from_files_and_records()
    runs_the_commands()
    says_what_to_install()
    print(f"The light job passed, with {towerfeed.__file__}")
