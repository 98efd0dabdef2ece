import re

import numpy as np

from tests import warm
from tests.support import ROOT

MODEL = """
import os, sys, keras, towerfeed
os.chdir(os.path.dirname(sys.argv[0]))
model = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)])
model.compile("adam", keras.losses.CategoricalCrossentropy(True))
"""


def test_the_training_pages_code_runs(data, tmp_path):
    *blocks, program = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S
    )
    (tmp_path / "D").symlink_to(data.dir)
    (tmp_path / "blocks.py").write_text(MODEL + "".join(blocks))
    (tmp_path / "program.py").write_text(program)
    assert "val_loss" in warm.python(tmp_path / "blocks.py")[0]
    for folder, step in (("C", 2), ("C2", 20)):
        assert f'"step": {step},' in np.load(tmp_path / folder / "checkpoint.npz")["about"].item()
    out, _ = warm.python(tmp_path / "program.py", f"--data_dir={data.dir}", "--num_gpus=4")
    assert out == "4 towers\n"
