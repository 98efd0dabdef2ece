import re
import shutil

import numpy as np
import pytest
from PIL import Image

import towerfeed
from tests import builders
from tests.support import flip_bit, python


def run(*arguments, code=0):
    return python("-m", "towerfeed", *arguments, code=code)


@pytest.mark.parametrize(
    "program", ["-m towerfeed", "-m towerfeed.datasets.norb", "train_example.py"]
)
def test_help_does_not_wait_for_tensorflow(program):
    out, imports = python("-X", "importtime", *program.split(), "--help")
    assert "--data_dir" in out
    assert "numpy" in imports and "tensorflow" not in imports


def test_info_says_what_it_found_and_why(data):
    out, _ = run("info", f"--data_dir={data.dir}")
    for name in ("mnist", "norb", "cifar10", "affnist"):
        for split in ("train", "test"):
            labels = getattr(data, name)[split][1]
            counts = ", ".join(f"{k}: {n}" for k, n in enumerate(np.bincount(labels)))
            assert re.search(
                f"(?m)^{name} {split}: {len(labels)} rows.*\n(  .*\n)*  classes  {counts}\n", out
            )
    assert "t10k-images-idx3-ubyte.gz, as there are no converted records" in out
    assert "images: float32 [3, 24, 24]" in out


@pytest.mark.parametrize("flag", ["--dataset=cifar10", "--dataset=norb", "--num_targets=2"])
def test_show_draws_a_line_for_each_tower(data, tmp_path, flag):
    output = tmp_path / "new/grid.png"
    run(
        "show",
        f"--data_dir={data.dir}",
        f"--output={output}",
        "--num_gpus=3",
        "--batch_size=6",
        flag,
    )
    inked = np.asarray(Image.open(output).convert("L")) < 255
    runs = np.diff(np.flatnonzero(np.diff(inked.any(1), prepend=False, append=False)))[::2]
    assert np.sum(runs > 50) == 3


def test_verify_names_the_file_and_record_that_is_damaged(data, tmp_path):
    builders.mnist(tmp_path)
    towerfeed.write_records(towerfeed.load("mnist", "test", data.dir).source, tmp_path)
    assert run("verify", f"--data_dir={tmp_path}")[0].count("ok  ") == 3
    (shard,) = tmp_path.glob("*.tfrecord-*")
    flip_bit(shard, shard.stat().st_size // 2)
    flip_bit(tmp_path / "train-images-idx3-ubyte.gz", 30_000)
    out, _ = run("verify", f"--data_dir={tmp_path}", code=1)
    assert f"PROBLEM  {shard} is damaged: record 11 fails its checksum" in out
    assert f"PROBLEM  {tmp_path}/train-images-idx3-ubyte.gz is damaged" in out


def test_verify_reads_the_real_2017_records(shared, tmp_path):
    folder = shutil.copytree(shared / "capsules", tmp_path / "d")
    assert run("verify", f"--data_dir={folder}")[0].count("ok  ") == 5
    flip_bit(folder / "norb/testduo.tfrecords", -10)
    assert (
        "testduo.tfrecords is damaged: record 5" in run("verify", f"--data_dir={folder}", code=1)[0]
    )


def test_bench_reports_rates_without_tensorflows_noise(data):
    out, err = run("bench", f"--data_dir={data.dir}", "--seconds=0.1", "--seed=1")
    assert len(re.findall(r"[1-9][\d,]* images/s", out)) == 2
    assert err == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("infos --data_dir=D", "Unexpected argument 'infos'"),
        ("info", "--data_dir is required"),
        ("info --data_dir=D/nowhere", "nowhere does not exist"),
        ("verify --data_dir=D/nowhere", "nowhere does not exist"),
        ("bench --data_dir=D --dataset=svhn", "Unexpected dataset 'svhn'"),
        ("bench --data_dir=D --batch_size=many", "--batch_size=many"),
        ("show --data_dir=D --num_gpus=3", "does not divide"),
        ("show --data_dir=D --output=grid", "--output must end in"),
        ("show --data_dir=D --colour", "Unknown command line flag 'colour'"),
    ],
)
def test_a_mistake_prints_one_message(data, arguments, message):
    _, err = run(*arguments.replace("=D", f"={data.dir}").split(), code=1)
    assert err.startswith("error: ") and message in err and err.count("\n") == 1
