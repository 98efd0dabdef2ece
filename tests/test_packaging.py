import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import zipfile

import pytest

from tests import builders
from tests.support import ENVIRONMENT, ROOT, python

PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
FEED = """
import towerfeed
batch = next(iter(towerfeed.load("mnist", "train", "data", batch_size=6)))
print(towerfeed.__file__, batch["images"].shape)
"""


def modules(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


@pytest.fixture
def project(tmp_path):
    junk = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "tests", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "project", symlinks=True, ignore=junk)


def commit(project):
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        subprocess.run([*git, *step], check=True, capture_output=True)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_a_read_only_install_converts_and_feeds_outside_the_checkout(tmp_path, project, route):
    site = tmp_path / "site"
    if route == "git":
        commit(project)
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


def install(package, site):
    """The package's files, and its requirements."""
    python(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package)
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    files = [path for path in (site / "towerfeed").rglob("*") if path.is_file()]
    assert (site / "bin/towerfeed").exists()
    return {path.relative_to(site): path.read_bytes() for path in files}, distribution.requires


HINTS = """
from towerfeed.inputs.base.extras import install_command
print(install_command("arrow"), install_command("tensorflow"), sep="\\n")
"""


def test_every_route_to_the_light_install_gives_the_same_package_less_tensorflow(tmp_path, project):
    commit(project)
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    python("-c", build, tmp_path, cwd=project / "lite")
    (sdist,) = tmp_path.glob("towerfeed_lite-*.tar.gz")
    files, required = install(project, tmp_path / "full")
    always = {line for line in required if "extra ==" not in line}
    heavy = {line for line in always if re.match("tensorflow|keras", line)}
    assert len(heavy) == 3
    routes = sdist, f"git+file://{project}#subdirectory=lite", f"{project}/lite[torch]"
    for number, route in enumerate(routes):
        light_files, light_required = install(route, tmp_path / f"light-{number}")
        assert light_files == files
        assert {line for line in light_required if "extra ==" not in line} == always - heavy
        assert set(required) - set(light_required) == heavy
    for site in ("full", "light-0"):
        outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / site)}}
        arrow, tensorflow = map(shlex.split, python("-c", HINTS, **outside)[0].splitlines())
        assert arrow == ["pip", "install", "pyarrow>=21"] and set(tensorflow[2:]) == heavy


def test_a_pytorch_job_needs_no_tensorflow(tmp_path):
    hidden = "'tensorflow', 'keras', 'tensorflow_datasets', 'jax', 'pyarrow', 'scipy', 'fsspec'"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys([{hidden}]))"
    )
    paths = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    assert "passed" in python(ROOT / "tests/light_job.py", tmp_path, env=ENVIRONMENT | paths)[0]
