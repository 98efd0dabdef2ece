"""The examples for Trainer, under torchrun, with gloo, on loopback."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import towerfeed
from tests.hf import texts
from tests.support import cluster

HERE = Path(__file__).parent
FILES = {"web": "web.jsonl", "code": "code.parquet", "books": "books.jsonl", "maths": "maths.jsonl"}
BATCH, LENGTH, SAVED, NEVER = 6, 16, 8, 10**6


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder that the runs wrote to, and each one's output."""
    folder = tmp_path_factory.mktemp("examples")
    texts.save_model(folder / "model")
    texts.write_chats(folder / "chats.jsonl")
    for seed, file in enumerate(FILES.values()):
        if file.endswith(".parquet"):
            pa.parquet.write_table(pa.Table.from_pylist(texts.corpus(seed)), folder / file)
        else:
            texts.write_lines(folder / file, texts.corpus(seed))

    def pretrain(corpora, *flags):
        flags += tuple(f"--corpus={name}={folder / FILES[name]}" for name in list(FILES)[:corpora])
        flags += f"--tokenizer={folder}/model", f"--checkpoint_dir={folder}/run", "--steps=20"
        flags += f"--length={LENGTH}", f"--batch_size={BATCH}", "--save_every=4"
        return ["hf_pretrain", *flags]

    def chat(name, *flags):
        flags += f"--chats={folder}/chats.jsonl", f"--model={folder}/model", "--length=40"
        return ["hf_chat", *flags, f"--checkpoint_dir={folder / name}", "--learning_rate=0.02"]

    before = "--weights=web=4,code=1,books=1", "--late_weights=web=0,code=1,books=1"
    after = "--weights=web=1,code=2,books=1,maths=2", "--late_weights=web=0,code=0,books=1,maths=1"
    jobs = {
        "killed": [2, SAVED + 2, *pretrain(3, *before)],
        "changed": [3, NEVER, *pretrain(4, *after, "--change_mixture")],
        "padded": [1, NEVER, *chat("padded", "--epochs=2")],
        "packed": [2, NEVER, *chat("packed", "--pack", "--accumulate=2", "--epochs=4")],
        "tiny": [1, NEVER, *chat("tiny", "--tiny")],
    }
    commands = [[n, HERE / "watched.py", folder / name, *rest] for name, (n, *rest) in jobs.items()]
    (out,) = cluster([HERE / "launch.py", json.dumps(commands, default=str)])
    results = dict(zip(jobs, json.loads(out), strict=True))
    for name, (code, output) in results.items():
        assert bool(code) == (name == "killed"), output[-6000:]
    return folder, {name: output for name, (_, output) in results.items()}


def noted(folder, name):
    """The rows of each step that every rank took, joined."""
    ranks = [map(json.loads, p.read_text().splitlines()) for p in sorted(folder.glob(f"{name}-?"))]
    return [tuple(row) for step in zip(*ranks, strict=False) for rows in step for row in rows]


def test_pretraining_resumed_on_other_ranks_weights_and_corpora_repeats_and_skips_no_row(runs):
    folder, outputs = runs
    killed, changed = noted(folder, "killed"), noted(folder, "changed")
    assert len(killed) == (SAVED + 2) * BATCH, outputs["killed"][-6000:]
    rows, shares = killed[: SAVED * BATCH] + changed, {}
    assert len(rows) == 20 * BATCH and "step 20: mean loss" in outputs["changed"]
    for name, file in FILES.items():
        read = towerfeed.from_parquet if file.endswith(".parquet") else towerfeed.from_json
        part = towerfeed.pack(towerfeed.tokenize(read(folder / file), folder / "model"), LENGTH)
        alone = next(towerfeed.Feed(towerfeed.mix({name: part}, {name: 1}), 99, seed=1).numpy())
        stream = list(map(tuple, alone["input_ids"].tolist()))
        own = [row for row in rows if row in stream]
        assert own == stream[: len(own)]
        phases = rows[:48], rows[48:96], rows[96:]
        shares[name] = [sum(row in stream for row in phase) for phase in phases]
    assert shares == {
        "web": [32, 8, 0],
        "code": [8, 16, 0],
        "books": [8, 8, 12],
        "maths": [0, 16, 12],
    }


def test_chats_are_learnt_packed_or_padded_from_the_same_loss(runs):
    folder, outputs = runs
    losses = {}
    for name in "padded", "packed", "tiny":
        (found,) = re.findall(r"loss on 6 held-out chats: (\S+) -> (\S+)", outputs[name])
        before, after = losses[name] = [float(loss) for loss in found]
        assert after < before - 0.2 and (folder / name / "model.safetensors").exists()
    assert losses["packed"][0] == pytest.approx(losses["padded"][0], abs=2e-4)
    assert max(row.count(texts.WORDS.index("user")) for row in noted(folder, "packed")) > 1
