"""The example of timm's recipe, under torchrun, with gloo, on loopback."""

import json
import re

import numpy as np

from tests.inputs.transforms.pictures import encoded, picture
from tests.support import ROOT, cluster

# Under --run-path, torchrun waits for a rank to return.
RANK = """
import runpy
try:
    runpy.run_path("examples/timm_recipe.py", run_name="__main__")
except SystemExit as end:
    assert not end.code, end.code
"""


def test_it_learns_and_resumes_on_other_ranks_as_the_unbroken_run(tmp_path):
    for name, tint in (("red", (1, 0.2, 0.2)), ("blue", (0.2, 0.2, 1))):
        for split, count in (("train", 24), ("val", 3)):
            (folder := tmp_path / split / name).mkdir(parents=True)
            for row in range(count):
                pixels = (picture(row, (20 + row, 30)) / 2 + 128) * tint
                (folder / f"{row}.jpg").write_bytes(encoded(pixels.astype(np.uint8), "JPEG"))
    (script := tmp_path / "rank.py").write_text(RANK)

    def job(ranks, run, epochs):
        flags = [f"--train={tmp_path}/train", f"--test={tmp_path}/val", "--recipe=a1"]
        flags += [f"--checkpoint_dir={tmp_path / run}", f"--epochs={epochs}"]
        return [ranks, str(script), *flags, "--size=16", "--batch_size=12"]

    jobs = [job(1, "whole", 6), job(2, "parts", 1), job(1, "parts", 6)]
    (out,) = cluster([ROOT / "tests/inputs/adapters/torch/launch.py", json.dumps(jobs)])
    codes, outputs = zip(*json.loads(out), strict=True)
    assert not any(codes), outputs
    assert re.findall(r"after step (\d+)", "".join(outputs)) == ["0", "0", "4"]
    for text in outputs[::2]:
        assert "step 24: test accuracy 1.0000 on 6 examples" in text
    with (
        np.load(tmp_path / "whole/checkpoint.npz") as one,
        np.load(tmp_path / "parts/checkpoint.npz") as two,
    ):
        np.testing.assert_allclose(one["arr_0"], two["arr_0"], atol=1e-4)
