"""From JSON to the first packed batch, beside Hugging Face's datasets, and the memory for it."""

import contextlib
import functools
import glob
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks import probe
from benchmarks.measure import Figure, Settings, interleave, seconds_of

LENGTH, BATCH, SHARDS = 2048, 8, 16
# Each one's name, and how many times sooner than the peer we must be.
TOKENIZERS = {"GPT-2": ("openai-community/gpt2", 12), "T5": ("google-t5/t5-small", 1)}
_MOST_ROUNDS = 3  # The peer takes most of a minute in each.

_WHOLE_FILE = """
import sys, towerfeed
towerfeed.tokenize(towerfeed.from_json(sys.argv[1], keys=["text"]), sys.argv[2], folder=sys.argv[3])
"""


def _make_up(folder: str, settings: Settings) -> None:
    """Words of random syllables, as frequent as Zipf's law has them, in documents of about 5 KB."""
    rng = np.random.default_rng(0)
    syllables = [a + b for a in "bcdfghlmnprstvw" for b in ("a", "e", "i", "o", "er", "in", "on")]
    words = np.array(["".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(100_000)])
    for shard in range(SHARDS):
        sizes = rng.integers(100, 1500, max(8, round(850 * settings.scale)))
        texts = (" ".join(words[rng.zipf(1.2, size) % len(words)]) + ".\n" for size in sizes)
        lines = (json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts))
        Path(folder, f"{shard:02}.jsonl").write_text("".join(lines))


def _ours(name: str, pattern: str, work: str) -> list[float]:
    """As in the peer, the clock starts once all is imported and the tokenizer is loaded."""
    from transformers import AutoTokenizer

    from towerfeed import Feed, from_json, pack, tokenize

    def first_batch() -> None:
        rows = pack(tokenize(from_json(pattern, keys=["text"]), tokenizer), LENGTH)
        assert next(iter(Feed(rows, BATCH, seed=1)))["input_ids"].shape == (BATCH, LENGTH)

    tokenizer = AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory(dir=work) as cache:
        os.environ["TOWERFEED_CACHE"] = cache
        return [seconds_of(first_batch) for _ in range(2)]


def _peer(name: str, folder: str, settings: Settings) -> list[float]:
    command = [sys.executable, os.path.join(settings.peer_folder, "text_peer.py"), name, folder]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [found["seconds"], found["seconds_again"]]


def _peak_megabytes(command: list[str]) -> float:
    """Of a process and all that it starts. A page that several share counts once."""
    process, peak = psutil.Popen(command, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e6


def _one_large_file(pattern: str, work: str, settings: Settings) -> Figure:
    lines = b"".join(Path(path).read_bytes() for path in sorted(glob.glob(pattern)))
    member = gzip.compress(lines, 1)
    copies = -(-round(1e9 * settings.scale) // len(lines))
    with tempfile.TemporaryDirectory(dir=work) as folder:
        with open(path := f"{folder}/all.jsonl.gz", "wb") as file:
            file.writelines([member] * copies)
        name = TOKENIZERS["GPT-2"][0]
        peak = _peak_megabytes([sys.executable, "-c", _WHOLE_FILE, path, name, folder])
    size = copies * len(lines) / 1e6
    return Figure(
        f"Peak MB with imports, one gzip file that holds {size:,.0f} MB", peak, at_most=1000
    )


def text(work: str, settings: Settings) -> Iterator[Figure]:
    """Raw JSON to the first packed batch"""
    with tempfile.TemporaryDirectory(dir=work) as made_up:
        if not settings.corpus:
            _make_up(made_up, settings)
        folder = settings.corpus or made_up
        pattern = os.path.join(glob.escape(folder), "*.jsonl")
        for title, (name, target) in TOKENIZERS.items():
            ours = functools.partial(probe.in_a_new_process, _ours, name, pattern, work, idle=None)
            contenders = {"ours": ours, "peer": functools.partial(_peer, name, folder, settings)}
            seconds = interleave(contenders, min(settings.rounds, _MOST_ROUNDS))
            for at, (state, least) in enumerate([("nothing cached", target), ("cached", 1)]):
                own, peer = seconds["ours"][:, at], seconds["peer"][:, at]
                yield Figure(f"{title}, {state}: seconds", own)
                yield Figure(f"{title}, {state}: times sooner than datasets", peer / own, least)
        yield _one_large_file(pattern, work, settings)
