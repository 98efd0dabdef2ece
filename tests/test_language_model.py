import re

import numpy as np

import towerfeed
from tests import tensors, warm  # noqa: F401
from tests.builders import save
from tests.support import ROOT


def test_perplexity_falls_and_is_the_same_for_any_batch_size_and_tower_count(tmp_path):
    documents = [np.arange(3 + n % 9, -1, -1, dtype="u2") for n in range(200)]  # Countdowns to eos.
    path = save(tmp_path / "corpus.bin", np.concatenate(documents).tobytes())
    flags = [f"--tokens={path}", "--dtype=uint16", "--eos=0", "--vocabulary=12", "--length=16"]
    results = []
    for more in (["--test_batch_size=3"], ["--test_batch_size=4", "--num_gpus=2"]):
        out, _ = warm.python("examples/language_model.py", *flags, "--steps=25", *more)
        results.append([float(n) for n in re.findall(r"perplexity (\S+) on (\d+)", out)[0]])
    held_out = towerfeed.split(towerfeed.from_arrays({"n": list(map(len, documents))}), 0.05)[1]
    assert results[0][1] == results[1][1] == held_out.read(range(10))["n"].sum() - 10
    assert results[0][0] < 1.5 and abs(results[0][0] - results[1][0]) <= 0.001


def test_attention_stays_within_a_segment_and_looks_only_back():
    source = (ROOT / "examples/language_model.py").read_text()
    scope = {"Any": object, "WIDTH": 8, "HEADS": 1, "BLOCKS": 1}
    exec(source[source.index("def transformer") : source.index("def main")], scope)
    tokens = np.tile([1, 2, 3, 4, 5, 6], (2, 1))
    tokens[1, 1] = 7
    rows = {"segment_ids": [1, 1, 1, 2, 2, 0], "positions": [0, 1, 2, 0, 1, 0]}
    inputs = {name: np.tile(row, (2, 1)) for name, row in rows.items()} | {"tokens": tokens}
    one, two = scope["transformer"](8, 6)(inputs).numpy()
    assert (np.abs(one - two).max(1) > 1e-5).tolist() == [False, True, True, False, False, False]
