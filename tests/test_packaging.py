import os
import shutil
import subprocess
import zipfile

import pytest

from tests import builders
from tests.support import ROOT, python

PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
FEED = """
import towerfeed
batch = next(iter(towerfeed.load("mnist", "train", "data", batch_size=6)))
print(towerfeed.__file__, batch["images"].shape)
"""


def modules(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_a_read_only_install_converts_and_feeds_outside_the_checkout(tmp_path, route):
    project, site = tmp_path / "project", tmp_path / "site"
    junk = shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__")
    shutil.copytree(ROOT, project, symlinks=True, ignore=junk)
    if route == "git":
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            subprocess.run([*git, *step], check=True, capture_output=True)
        package = f"git+file://{project}"
    else:
        for link in ("inputs", "datasets", "flags"):  # As in a checkout without links.
            (project / "towerfeed" / link).unlink()
        python(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, project)
        (package,) = tmp_path.glob("*.whl")
        assert all(name.startswith("towerfeed") for name in zipfile.ZipFile(package).namelist())
    python(*PIP, "install", *OFFLINE, "--target", site, package)
    installed = sorted(site.rglob("*"))
    for folder in ("inputs", "datasets", "flags"):
        assert modules(site / "towerfeed" / folder) == modules(ROOT / folder)
    subprocess.run(["chmod", "-R", "a-w", site], check=True)
    builders.mnist(tmp_path / "raw")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    python("-m", "towerfeed.datasets.mnist", "--data_dir=raw", "--output_dir=data", **outside)
    assert "60 records" in python(site / "bin/towerfeed", "verify", "--data_dir=data", **outside)[0]
    assert python("-c", FEED, **outside)[0] == f"{site}/towerfeed/__init__.py (6, 28, 28, 1)\n"
    assert sorted(site.rglob("*")) == installed
