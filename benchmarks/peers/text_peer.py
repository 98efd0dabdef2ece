"""From raw text to the first packed batch, with Hugging Face's datasets.

    python text_peer.py write FOLDER        makes the corpus, 16 JSON Lines files
    python text_peer.py TOKENIZER FOLDER    prints the seconds, with an empty cache and again

The corpus is real, and nothing in it repeats: Debian's `linux-doc-6.1` and `dict-gcide`.
The clock starts after the imports and after the tokenizer has been loaded.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path
from typing import Any

LENGTH, BATCH = 2048, 8


def write(folder: Path) -> None:
    def read(suffix: str) -> list[str]:
        packed = (Path(path).read_bytes() for path in sorted(listed) if path.endswith(suffix))
        return [gzip.decompress(each).decode(errors="replace") for each in packed]

    listed = subprocess.check_output(
        ["dpkg", "-L", "linux-doc-6.1", "dict-gcide"], text=True
    ).split()
    entries = read("gcide.dict.dz")[0].split("\n\n")
    documents = read(".rst.gz") + [
        "\n\n".join(entries[i : i + 25]) for i in range(0, len(entries), 25)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(16):
        lines = [
            json.dumps({"id": n, "text": text}) + "\n"
            for n, text in enumerate(documents)
            if n % 16 == shard
        ]
        (folder / f"{shard:02}.jsonl").write_text("".join(lines))


def first_batch(datasets: Any, tokenizer: Any, folder: Path, cache: str) -> Any:
    """Tokenise, then join and cut into rows, on all cores, as transformers' example scripts do."""

    def tokenized(batch: Any) -> dict[str, list[list[int]]]:
        ids = tokenizer(batch["text"], add_special_tokens=False, return_attention_mask=False)[
            "input_ids"
        ]
        return {"ids": [[*own, tokenizer.eos_token_id] for own in ids]}

    def packed(batch: Any) -> dict[str, list[list[int]]]:
        ids = list(chain.from_iterable(batch["ids"]))
        return {"ids": [ids[i : i + LENGTH] for i in range(0, len(ids) - LENGTH + 1, LENGTH)]}

    cores, files = len(os.sched_getaffinity(0)), sorted(map(str, folder.glob("*.jsonl")))
    rows = datasets.load_dataset("json", data_files=files, split="train", cache_dir=cache)
    rows = rows.map(tokenized, batched=True, num_proc=cores, remove_columns=rows.column_names)
    rows = rows.map(packed, batched=True, num_proc=cores)
    return next(rows.shuffle(1).with_format("numpy").iter(BATCH))


def main(name: str, folder: Path) -> None:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    from transformers import AutoTokenizer

    import datasets

    tokenizer, seconds = AutoTokenizer.from_pretrained(name), []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.perf_counter()
            assert first_batch(datasets, tokenizer, folder, cache)["ids"].shape == (BATCH, LENGTH)
            seconds.append(round(time.perf_counter() - start, 2))
    found = {"seconds": seconds[0], "seconds_again": seconds[1]}
    print(json.dumps({"peer": "datasets", "workload": "text"} | found))


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    else:
        main(sys.argv[1], Path(sys.argv[2]))
