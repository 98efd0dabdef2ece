import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from absl import flags

import towerfeed
from tests.builders import save
from tests.support import ENVIRONMENT, python
from towerfeed import __main__ as command
from towerfeed.inputs.caching.layout import DESCRIPTION, Layout
from towerfeed.inputs.files import claims


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def run(capsys, home):
    def run(line="", code=0):
        capsys.readouterr()
        command.define_flags(values := flags.FlagValues())
        words = values(["towerfeed", "cache", *shlex.split(line)])[1:]
        assert command.run(values, words) == code
        return capsys.readouterr().out

    return run


def cached(folder, rows):
    """The folder of a new entry."""
    before = set(folder.glob("*"))
    towerfeed.from_arrays({"x": np.arange(rows)}).cache(folder)
    return (set(folder.glob("*")) - before).pop()


def unfinished(folder, key="a" * 32, name="photos"):
    layout = Layout(str(folder / key))
    layout.describe(name, 30, 3)
    save(Path(layout.piece(0)), bytes(2_000_000))
    save(Path(layout.input(1)), bytes(400_000))
    save(folder / key / f"work/00000001.piece.{'0' * 16}.partial", bytes(100_000))
    return layout


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def line_of(name, output):
    (line,) = (line for line in output.splitlines() if line.startswith(name[:12]))
    return line


def test_it_lists_finished_and_unfinished_sources_and_indexes_with_sizes(run, home):
    assert "Nothing is cached" in run()
    entry = cached(home / "sources", 7)
    unfinished(home / "sources")
    towerfeed.from_csv(save(home.parent / "a.csv", b"x\n1\n"))
    output = run()
    assert " finished " in line_of(entry.name, output)
    assert line_of(entry.name, output).endswith("7 rows of arrays")
    assert line_of("a" * 12, output).split()[1] == "2.50MB"
    assert " 1 of 3 pieces " in line_of("a" * 12, output)
    assert "1 file(s)" in line_of("csv", output)
    assert "csv" not in run(f"{home}/sources").replace(str(home), "")


def test_it_removes_by_name_or_all_and_the_next_call_computes_again(run, home):
    one, two = cached(home / "sources", 7), cached(home / "sources", 8)
    towerfeed.from_csv(save(home.parent / "a.csv", b"x\n1\n"))
    before = files(home)
    for names in (f"{one.name[:12]},nothing", "", one.name[:3], "..", f"all,{one.name}"):
        with pytest.raises(ValueError, match="has no entry"):
            run(f"--remove={names}")
    assert files(home) == before
    assert "Removed" in run(f"--remove={one.name[:12]}")
    assert files(home) == {name for name in before if one.name not in name}
    assert not one.exists()
    assert cached(home / "sources", 7) == one
    run(f"--remove={two.name}")
    assert not two.exists()
    unfinished(home / "sources")
    run("--remove=all")
    assert not files(home)
    assert not os.listdir(home / "sources")


def test_it_removes_nothing_that_is_not_ours_and_follows_no_link(run, tmp_path):
    folder, outside = tmp_path / "mine", tmp_path / "outside"
    far = cached(outside, 7)
    key = cached(folder, 8).name
    own = ["notes.txt", f"{'b' * 32}/summary", f"{'b' * 32}/pieces/00000000.piece", "work/a.claim"]
    own += [f"index/{'c' * 32}.jpg", f"{key}/README", f"{key}/work/my.input", f"{key}/pieces/a"]
    for name in own:
        save(folder / name, b"mine")
    linked = Path(unfinished(folder, "d" * 32).path)
    os.remove(linked / "pieces/00000000.piece")
    os.rmdir(linked / "pieces")
    links = {far.name: far, "sources": outside, f"{linked.name}/pieces": far / "pieces"}
    links[f"{key}/pieces/00000009.piece"] = far / "summary"
    for name, target in links.items():
        os.symlink(target, folder / name)
    before = files(outside)
    output = run("mine --remove=all")
    assert output.count("Removed") == 2
    assert "sources is a link" in output
    assert files(outside) == before
    assert all((folder / name).read_bytes() == b"mine" for name in own)
    assert all((folder / name).is_symlink() for name in links)
    assert "Nothing is cached" in run("mine")


def test_an_entry_stays_while_it_is_computed(run, home):
    layout, idle = unfinished(home / "sources"), unfinished(home / "sources", "b" * 32)
    with claims.claim(path := layout.claim(layout.piece(1))):
        before = files(Path(layout.path))
        assert "running" in line_of("a" * 12, run())
        assert "is being computed" in run("--remove=all", code=1)
        assert files(Path(layout.path)) == before
    assert not os.path.exists(idle.path)
    os.utime(save(Path(path), b"a machine that was lost\n"), (1, 1))
    run("--remove=all")
    assert not files(home)


@pytest.mark.parametrize("description", [None, b"", b"{", b"[1]", b"\xff", b"[" * 10**5, b"{}"])
def test_a_half_written_entry_is_listed_and_removed(run, home, description):
    name = f"work/{DESCRIPTION}.{'0' * 16}.partial" if description is None else DESCRIPTION
    save(home / "sources" / ("a" * 32) / name, description or b"")
    assert "0 of ? pieces" in run()
    run("--remove=all")
    assert not files(home)


def test_an_entry_of_another_format_stays(run, home):
    save(home / "sources" / ("a" * 32) / DESCRIPTION, json.dumps({"format_version": 99}).encode())
    assert "another release" in run("--remove=all", code=1)
    assert files(home)


def test_names_stay_text(run, home):
    unfinished(home / "sources", name="café\n\x1b[2J\udcff")
    for output in (run(), run("--remove=all")):
        assert "café\\n\\x1b[2J\\udcff" in output


@pytest.mark.parametrize("line", ["nowhere", "a b", __file__])
def test_a_wrong_folder_is_refused(run, line):
    with pytest.raises(ValueError, match=r"--remove=NAME|no folder"):
        run(line)


def test_as_a_program(home):
    unfinished(home / "sources")
    options = {"env": ENVIRONMENT | {"TOWERFEED_CACHE": str(home)}}
    assert "30 rows of photos" in python("-m", "towerfeed", "cache", **options)[0]
    python("-m", "towerfeed", "cache", "--remove", "all", **options)
    assert not files(home)
