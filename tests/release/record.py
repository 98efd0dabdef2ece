"""Records what release 4badb16 gives. It has been run, and never replaces its recording.

PYTHONPATH=A_CHECKOUT_OF_4badb16 python tests/release/record.py NEW_FOLDER
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import towerfeed

RELEASE = "4badb16"


def check_release():
    checkout = Path(towerfeed.__file__).parents[1]
    command = ["git", "-C", checkout, "describe", "--always", "--dirty", "--exclude=*"]
    found = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if not found.startswith(RELEASE) or found.endswith("dirty"):
        sys.exit(f"towerfeed comes from {checkout} ({found}). Put {RELEASE} on PYTHONPATH.")


def save(path, values):
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in values.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder, scratch):
    from PIL import Image

    from tests.release import cases, feeds, interface, sources, views
    from tests.release.files import Files, noise

    files = Files(scratch, folder)
    Image.fromarray(noise("photo", 5, 7, 3)).resize((56, 40)).save(folder / "photo.jpg")
    names = {name: interface.describe(name) for name in interface.public_names()}
    others = {"flags": interface.input_flags(), "attributes": interface.attributes(scratch)}
    save(folder / "interface.json", names | others)
    for name, (make, options) in sources.STORED.items():
        towerfeed.write_records(make(files), folder / "records", name=name, **options)
    views.save_checkpoints(folder / "checkpoints")
    save(folder / "views.json", {name: view(files) for name, view in views.VIEWS.items()})
    save(
        folder / "corrected.json", {n: make(files).state(3) for n, make in feeds.CORRECTED.items()}
    )
    seen = {}
    for name, case in cases.CASES.items():
        start, seen[name] = time.process_time(), case(files, None)
        print(f"{time.process_time() - start:5.2f} s  {name}", flush=True)
    save(folder / "cases.json", seen)


if __name__ == "__main__":
    check_release()
    sys.path[0] = str(Path(__file__).parents[2])  # For `tests`: towerfeed is already imported.
    target = Path(sys.argv[1]).absolute()
    if target.exists():
        sys.exit(f"{target} exists, and a recording is never replaced. Name a new folder.")
    target.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        record(target, Path(temporary))
