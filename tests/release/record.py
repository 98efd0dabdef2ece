"""Records what a release gives, with that release's own code. It never replaces a recording.

PYTHONPATH=A_CLEAN_CHECKOUT_OF_RELEASE python tests/release/record.py RELEASE NEW_FOLDER
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import towerfeed


def check_release(release):
    checkout = Path(towerfeed.__file__).parents[1]
    command = ["git", "-C", checkout, "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if not found.startswith(release) or found.endswith("dirty"):
        sys.exit(f"towerfeed comes from {checkout} ({found}). Put {release} on PYTHONPATH.")


def save(path, values):
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in values.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(release, folder, scratch):
    from tests.release import interface

    os.environ["TOWERFEED_CACHE"] = str(scratch / "cache")
    recording = importlib.import_module(f"tests.release.r{release}.recording")
    files, others = recording.record(folder, scratch)
    for name, values in others.items():
        save(folder / f"{name}.json", values)
    save(folder / "interface.json", interface.everything(scratch))
    seen = {}
    for name, case in recording.CASES.items():
        start, seen[name] = time.process_time(), case(files, None)
        print(f"{time.process_time() - start:5.2f} s  {name}", flush=True)
    save(folder / "cases.json", seen)


if __name__ == "__main__":
    check_release(sys.argv[1])
    sys.path[0] = str(Path(__file__).parents[2])  # For `tests`: towerfeed is already imported.
    target = Path(sys.argv[2]).absolute()
    if target.exists():
        sys.exit(f"{target} exists, and a recording is never replaced. Name a new folder.")
    target.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        record(sys.argv[1], target, Path(temporary))
