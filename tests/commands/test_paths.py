import io
import re
import shlex

import numpy as np
import pytest
from absl import flags
from PIL import Image

import towerfeed
from tests import builders, shard_files
from tests.support import ROOT, flip_bit, python
from towerfeed import DataError
from towerfeed import __main__ as command


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (150, 200, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in a folder that holds photos and their records."""
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["cat"] * 4 + ["dog"] * 2):
        builders.save(tmp_path / f"photos/{name}/{number}.jpg", jpeg(number))
    towerfeed.write_records(towerfeed.from_images("photos"), "records", max_shard=2)
    for shard in range(3):
        members = [(f"{n}.{k}", v) for n in "ab" for k, v in (("jpg", jpeg(shard)), ("cls", b"7"))]
        builders.save(tmp_path / f"shards/{shard}.tar", shard_files.tar(members))
        rows = [shard_files.example({"x": [n] * n, "label": n % 2}) for n in range(50)]
        builders.save(tmp_path / f"rows/{shard}", shard_files.framed(rows))

    def run(line, code=0):
        command.define_flags(values := flags.FlagValues())
        words = values(["towerfeed", *shlex.split(line)])[1:]
        assert (command.run(values, words) or 0) == code
        return capsys.readouterr().out

    return run


def problems(out):
    return re.findall(r"(?m)^PROBLEM  \S*?/(\w+/[^/\s]+)\s", out)


def test_info_describes_whatever_a_path_holds(run):
    for path in ("photos", "records", "--data_dir=photos"):
        out = run(f"info {path}")
        assert ": 6 rows" in out and "row by row" in out and "such as 200 x 150" in out
        assert "classes  cat: 4, dog: 2\n" in out
    assert "classes  7: 4\n" in run("info shards/0.tar shards/2.tar")
    out = run("--seed 3 info 'rows/*'")
    assert "150 rows" in out and "x: int64 [None]" in out and "0: 75, 1: 75" in out


def test_a_path_may_be_a_named_data_set(run, tmp_path):
    builders.cifar10(tmp_path / "raw")
    assert run("info raw") == run("info --data_dir=raw")
    assert "Wrote" in run("show raw --batch_size=1")


def test_names_cannot_send_codes_to_the_terminal(run, tmp_path):
    builders.save(tmp_path / "photos/\x1b[2J\n/\udcff.jpg", b"no picture")
    for out in (run("info photos"), run("verify photos", 1)):
        assert "\\x1b[2J\\n" in out and "\x1b" not in out


def test_verify_lists_every_bad_photo(run, tmp_path):
    assert run("verify photos").startswith("ok  ")
    builders.save(tmp_path / "photos/cat/0.jpg", jpeg(0)[:9000])
    builders.save(tmp_path / "photos/cat/2.jpg", b"")
    (tmp_path / "photos/cat/gone.jpg").symlink_to("nothing")
    builders.save(tmp_path / "photos/dog/5.jpg", b"<html>")
    bad = ["cat/0.jpg", "cat/2.jpg", "cat/gone.jpg", "dog/5.jpg"]
    assert problems(run("verify photos", 1)) == bad
    (tmp_path / "photos/cat/gone.jpg").unlink()
    towerfeed.write_records(towerfeed.from_images("photos"), "records")
    assert re.findall(r"\(row (\d)\)", run("verify records", 1)) == ["0", "2", "5"]


def test_verify_lists_every_damaged_shard(run, tmp_path):
    for folder, pattern in (("records", "*.tfrecord-*"), ("rows", "*"), ("shards", "*")):
        assert run(f"verify {folder}").startswith("ok  ")
        first, _, last = sorted((tmp_path / folder).glob(pattern))
        first.write_bytes(first.read_bytes()[:1000])
        flip_bit(last, 150)
        out = run(f"verify {folder}", 1)
        assert problems(out) == [f"{folder}/{first.name}", f"{folder}/{last.name}"], out
    assert problems(run("verify rows/0", 1)) == ["rows/0"]


def test_verify_finds_a_bad_photo_inside_a_whole_shard(run, tmp_path):
    members = [("a.jpg", jpeg(0)[:5000]), ("a.cls", b"1")]
    builders.save(tmp_path / "shards/3.tar", shard_files.tar(members))
    assert re.fullmatch(r"PROBLEM  'jpg' of \S+3\.tar.*\(row 6\).*\n", run("verify shards", 1))


@pytest.mark.parametrize("path", ["records", "--data_dir=records", "shards --split=test"])
def test_show_draws_what_a_path_holds(run, path):
    run(f"show {path} --batch_size=2 --output=new/grid.png")
    colours = np.asarray(Image.open("new/grid.png").convert("RGB"), int)
    assert (np.ptp(colours, axis=2) > 10).sum() > 20_000


def test_one_of_several_tables_is_chosen_by_split_or_by_name(run):
    for name, count in (("pets-train", 3), ("pets-test", 2)):
        source = towerfeed.from_arrays({"image": np.zeros((count, 8, 8), np.uint8)})
        towerfeed.write_records(source, "both", name=name)
    assert run("verify both").count("ok  ") == 2
    assert run("info both --table=pets-test").startswith("pets-test: 2 rows")
    run("show both --batch_size=1 --split=test --output=a.svg")
    towerfeed.write_records(source, "records", name="more")
    with pytest.raises(ValueError, match="tables data, more. Choose one with --table"):  # noqa: RUF043
        run("bench records")
    assert "rows/s" in run("bench records --table=more --seconds=0.01")


def test_bench_crops_photos_and_needs_no_tensorflow(run):
    out = run("bench shards --seconds=0.01 --batch_size=4")
    assert re.search(r"RandomResizedCrop\(224\).* on jpg\n(?s:.*)[1-9][\d,]* images/s", out)
    arguments = "-X importtime -m towerfeed bench photos --seconds 0.01 --batch_size 4".split()  # noqa: SIM905
    out, imports = python(*arguments, cwd=".")
    assert "images/s" in out and "tensorflow" not in imports


def test_index_is_stored_beside_the_shards(run, tmp_path):
    before = set((tmp_path / "rows").rglob("*"))
    run("index rows")
    assert set((tmp_path / "rows").rglob("*")) > before


def test_check_needs_no_data(run, monkeypatch):
    monkeypatch.setattr("towerfeed.commands.check.VIEWS", {"no_such_framework": None})
    assert "not installed" in run("check")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info nowhere", "nowhere does not exist"),
        ("verify nowhere", "nowhere does not exist"),
        ("info photos --data_dir=photos", "not both"),
        ("info records --table=x", "--table must be one of those in records: data"),
        ("show rows", "nothing to draw"),
        ("show photos --split=val", "--split must be train or test"),
        ("show photos --split=test --step=1", "past this evaluation's 1 steps"),
        ("index", "needs a PATH"),
        ("check photos", "use verify"),
    ],
)
def test_a_mistake_is_named(run, line, message):
    with pytest.raises((ValueError, DataError), match=message):
        run(line)


def test_the_commands_in_the_docs_run(run):
    text = (ROOT / "docs/guides/inspecting.md").read_text()
    lines = re.findall(r"(?m)^towerfeed ((?!check|cache|tokenize).*?) *(?:#.*)?$", text)
    assert len(lines) >= 5
    for line in lines:
        assert run(f"{line} --seconds=0.01 --batch_size=4")


def test_shards_that_need_an_argument_can_be_indexed(run, tmp_path):
    builders.save(tmp_path / "shards/3.tar", shard_files.tar([("a.cls", b"1")]))
    with pytest.warns(UserWarning, match="has no 'jpg'"):
        assert "index of 4 file(s)" in run("index shards")
