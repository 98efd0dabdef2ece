"""The guide's programs, and other libraries' augmentations in MapRows."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from tests.contract import joined_ranks, rows_of
from tests.inputs.transforms.pictures import feed_of, files
from tests.support import ROOT, python
from towerfeed import transforms as T

GUIDE = (ROOT / "docs/guides/own-data.md").read_text()


def test_the_guides_steps_do_what_it_says():
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", GUIDE)), names := {})
    choosy, batched, twins = (next(names[n].numpy()) for n in ("choosy", "batched", "twins"))
    assert (choosy["mask"] == (choosy["index"] % 10 != 3)).all()
    gains = batched["image"].sum((1, 2, 3)) / names["images"][batched["index"]].sum((1, 2, 3))
    assert 0.5 <= gains.min() < 0.6 and 0.9 < gains.max() <= 1
    assert twins["one"].shape == (128, 24, 24, 3) and (twins["one"] != twins["two"]).any()


def test_the_guides_torchvision_program_runs(tmp_path):
    pytest.importorskip("torchvision")
    for row in range(32):
        (tmp_path / f"train/{row % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"train/{row % 2}/{row}.jpg").write_bytes(files()[0])
    (tmp_path / "train.py").write_text(re.search(r"(?s)```py\n(.*?)```", GUIDE)[1])
    assert python("train.py", cwd=tmp_path) == ("torch.Size([16, 3, 224, 224])\n" * 2, "")


def test_timms_and_torchvisions_steps_repeat_on_any_layout_and_after_a_resume():
    timm, v2 = pytest.importorskip("timm"), pytest.importorskip("torchvision.transforms.v2")
    ours = timm.data.create_transform(16, True, auto_augment="rand-m9-mstd0.5", re_prob=0.5)
    augment = v2.Compose([v2.RandomRotation(30), ours])

    def feed(processes):
        def load(row, _):
            return {"image": augment(Image.open(io.BytesIO(row["image"])).convert("RGB"))}

        return feed_of(files(), T.MapRows(load, processes), 4)

    right = rows_of(one := feed(1), 6)
    assert len(np.unique(right["image"], axis=0)) == 24
    later = joined_ranks(feed(2).restore(one.state(2)), 2, 4)
    assert later == {name: values[8:] for name, values in right.items()}
    with pytest.warns(UserWarning, match="processes=2"):
        feed(0)
    with pytest.raises(ValueError, match=r"torchvision's.*MapRows\(fn, processes=2\)"):
        feed_of(files(), augment)
