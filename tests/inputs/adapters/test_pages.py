import re

import jax
import numpy as np

from tests.support import ROOT

jax.config.update("jax_num_cpu_devices", 8)


def run(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
        exec(block, names)
    return names


def test_the_pytorch_page_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("pytorch.md")
    assert names["accuracy"] > 0.5 and 500 < names["trainer"].callback_metrics["right"] <= 1000


def test_the_jax_page_trains_and_resumes():
    names = run("jax.md")
    np.testing.assert_allclose(names["weights"], 1, atol=0.1)
    assert next(names["batches"])["y"].tolist() == next(names["feed"].numpy(100))["y"].tolist()
