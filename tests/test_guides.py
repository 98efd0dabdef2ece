"""The manual's programs run as printed, and give what their pages say."""

import gzip
import itertools
import json
import re
import shutil
from pathlib import Path

import fsspec
import h5py
import jax
import numpy as np
import pyarrow as pa
import pytest
import torch

import towerfeed
from tests import annotated_files, builders, media_files, s3, tensors, tokenizers_made, warm  # noqa: F401  `tensors` makes eight logical CPUs.
from tests.shard_files import example, framed, tar
from tests.support import ROOT, everything
from tests.table_files import pictures, write_parquet
from towerfeed.commands import index

jax.config.update("jax_num_cpu_devices", 8)

IMAGES, _ = builders.rows(8, (30, 40, 3))
bucket = s3.bucket


def blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())


def run(page):
    """The names that a page's blocks leave, run in turn."""
    exec("".join(blocks(page)), names := {})
    return names


def first(feed):
    return next(feed.numpy())


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def named_sets(data):
    Path("data").symlink_to(data.dir)


@pytest.fixture
def photos():
    for row, pixels in enumerate(IMAGES):
        for name, tint in (("blue", (0.2, 0.2, 1)), ("red", (1, 0.2, 0.2))):
            content = builders.png(((pixels / 2 + 128) * tint).astype(np.uint8))
            for place in [f"train/{name}/", f"images/{name}", *[f"val/{name}/"] * (row < 3)]:
                builders.save(Path(f"{place}{row}.png"), content)
            builders.save(Path(f"masks/{name}{row}.png"), builders.png(pixels[..., 1] % 3))


@pytest.fixture
def shards():
    photo = builders.png(IMAGES[0])
    record = example({"image/encoded": photo, "image/class/label": 3})
    for shard in range(2):
        builders.save(Path(f"imagenet/train-{shard}"), framed([record] * 5))
        builders.save(Path(f"tars/train-00{shard}.tar"), tar([("a.jpg", photo), ("a.cls", b"3")]))


def test_every_guide_has_a_program_that_is_run_here():
    for page in ROOT.glob("docs/guides/*.md"):
        assert blocks(page) and f'"docs/guides/{page.name}"' in Path(__file__).read_text(), page


def test_the_readmes_three_frameworks_get_the_same_values(photos):
    names, got = {}, []
    for block in blocks("README.md"):  # Each loop ends after one step.
        exec(re.sub(r"(for \w+) in (feed\.\w+\(.*\)):", r"\1, _ in zip(\2, 'a'):", block), names)
        got.append(names.get("x"))
    _, in_tensorflow, in_torch, in_jax = got
    right = first(names["feed"])["image"]
    np.testing.assert_array_equal(in_tensorflow, right[:8])
    np.testing.assert_array_equal(in_torch, right)
    np.testing.assert_array_equal(in_jax, right)


@pytest.mark.filterwarnings("ignore:.*official CIFAR-10")
def test_small_images_and_migration(named_sets, capsys):
    names = run("docs/guides/small-images.md")
    assert capsys.readouterr().out == "(32, 28, 28, 1)\n" * 3 and names["counted"] == 23
    assert first(names["cifar"])["images"].shape == (128, 3, 32, 32)
    towers = run("docs/guides/migration.md")["towers"]
    np.testing.assert_array_equal(towers[3]["images"], first(names["train"])["images"][96:])


def test_photos(photos, capsys):
    torch.manual_seed(0)
    names = run("docs/guides/photos.md")
    test, modern, pairs, masked = (first(names[n]) for n in ("test", "modern", "pairs", "masked"))
    assert capsys.readouterr().out == "accuracy 1.0\n"
    assert test["image"].shape == (32, 3, 224, 224) and test["mask"].sum() == 6
    assert modern["image"].shape == (32, 3, 224, 224) and np.allclose(modern["label"].sum(1), 1)
    deit, dino = first(names["deit"]), first(names["dino"])
    assert (
        deit["image"].shape == (48, 3, 224, 224)
        and np.ptp(deit["index"].reshape(-1, 3), 1).max() == 0
    )
    assert dino["global_1"].shape == (8, 3, 224, 224) and dino["local_7"].shape == (8, 3, 96, 96)
    assert set(pairs) == {"first", "second", "index", "mask"}
    assert np.unique(masked["segmentation"]).tolist() == [0, 1, 2]


def test_detection(photos):
    folder, objects = annotated_files.write_coco(Path("coco").absolute())
    for split in ("train2017", "val2017"):
        Path(split).symlink_to(folder)
        Path(f"instances_{split}.json").symlink_to(objects)
    photo = {"bytes": builders.png(IMAGES[0]), "path": "a.png"}
    listed = [{"bbox": [[0.0, 0, 40, 30]] * n, "category": [7] * n} for n in (1, 2)]
    Path("data").mkdir()
    write_parquet("data/train-0.parquet", pa.table({"image": [photo] * 2, "objects": listed}))
    for name, times in ("small", 1), ("large", 4):
        pixels = IMAGES[0].repeat(times, 0).repeat(times, 1)
        builders.save(Path(f"{name}/a.png"), builders.png(pixels))
    names = run("docs/guides/detection.md")
    assert all(len(t["boxes"]) == len(t["labels"]) == len(t["masks"]) for t in names["targets"])
    np.testing.assert_allclose(names["found"][30], [[8, 4, 24, 16], [0, 0, 2.5, 3]], atol=1e-4)
    assert len(names["found"]) == 3 and first(names["one_by_one"])["image"].shape == (1, 30, 40, 3)
    hub, pairs = first(names["hub"]), first(names["pairs"])
    assert hub["objects/category"].lengths.tolist() == (hub["index"] + 1).tolist()
    np.testing.assert_array_equal(pairs["target"][:, ::4, ::4], pairs["image"])
    assert first(names["diffusion"])["image"].shape == (4, 3, 896, 1152)


def test_speech():
    import transformers

    tokenizer = tokenizers_made.wrapped(tokenizers_made.byte_level(), eos_token="<e>")
    tokenizer.save_pretrained("openai/whisper-tiny")  # A folder comes before the hub.
    sizes = {
        f"{side}coder_{name}": 1 for side in ("en", "de") for name in ("layers", "attention_heads")
    }
    ids = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0
    )
    config = transformers.WhisperConfig(d_model=8, vocab_size=len(tokenizer), **sizes, **ids)
    transformers.WhisperForConditionalGeneration(config).save_pretrained("openai/whisper-tiny")
    files = [media_files.sound(media_files.noise(count), form="FLAC") for count in (900, 20_000)]
    for row, file in enumerate(files):
        for place in (f"LibriSpeech/1/2/1-2-{row}.flac", f"sounds/{row}/a.flac"):
            builders.save(Path(place), file)
    Path("LibriSpeech/1/2/1-2.trans.txt").write_text("1-2-1 NO MORE\n1-2-0 YES")
    Path("data").mkdir()
    rows = {"audio": [{"bytes": file, "path": "a"} for file in files], "text": ["yes", "no more"]}
    write_parquet("data/train-0.parquet", pa.table(rows))
    names = run("docs/guides/speech.md")
    assert names["batch"]["features"].shape == (2, 80, 3000)
    for batch in first(names["hub"]), first(names["waves"]):
        labels = batch["labels"][batch["index"].argmin()]
        assert labels[labels != -100].tolist() == tokenizer("yes").input_ids[1:]
    assert sorted(batch["audio_mask"].sum(1)) == [1800, 40_000]
    assert first(names["clips"])["features"].shape == (8, 201, 64)


def test_video():
    for place in ("train/a", "train/b", "val/b"):
        builders.save(Path(f"{place}/0.mp4"), media_files.video())
    builders.save(Path("tars/0.tar"), tar([("a.mp4", media_files.video()), ("a.cls", b"3")]))
    names = run("docs/guides/video.md")
    assert names["clips"].shape == first(names["sharded"])["video"].shape == (4, 16, 3, 224, 224)
    assert first(names["test"])["label"].tolist() == [1, -1, -1, -1]


def test_image_files(photos):
    shutil.rmtree("val/blue")
    Path("labels.csv").write_bytes(
        b"path,label\r\nimages/red0.png,red\r\nimages/blue0.png,blue\r\n"
    )
    names = run("docs/reference/image-files.md")
    assert everything(names["held_out"])["label"].tolist() == [1, 1, 1]
    listed = everything(names["listed"])
    assert names["listed"].classes == ["blue", "red"] and listed["label"].tolist() == [1, 0]
    assert listed["image"][0] == Path("images/red0.png").read_bytes()


def test_shards(shards, capsys):
    run("docs/guides/shards.md")
    records, samples = capsys.readouterr().out.splitlines()
    assert records == "(8, 224, 224, 3) [3 3 3 3 3 3 3 3]"
    assert samples.startswith("(8, 224, 224, 3) [b'a' ")


def test_the_command_stores_indexes_that_a_copy_uses(shards, tmp_path, capsys, monkeypatch):
    index.run(None, "imagenet")
    assert f"2 file(s) in {tmp_path}/imagenet/.towerfeed-index" in capsys.readouterr().out
    copy = shutil.copytree("imagenet", "copy", copy_function=shutil.copyfile)
    monkeypatch.setattr(f"{towerfeed.from_tfrecords.__module__}.index_records", None)
    assert towerfeed.from_tfrecords(copy).read([9])["image/class/label"].tolist() == [3]


def test_tables(capsys):
    Path("trips.csv").write_text("miles,riders,fare,note\n1.5,2,9.25,a\n3,,12,b\n")
    Path("data").mkdir()
    images = [{"bytes": file, "path": "a.png"} for file in pictures(4)[0]]
    write_parquet("data/train-0.parquet", pa.table({"image": images, "label": range(4)}))
    with h5py.File("data.h5", "w") as stored:
        stored["x"] = np.ones((8, 3))
    for day in range(24):
        Path(f"criteo/day={day}").mkdir(parents=True)
        logs = {"I10": [day, None], "I2": [0.5, 1.5], "C1": ["a", None], "history": [[1], None]}
        write_parquet(f"criteo/day={day}/0.parquet", pa.table(logs))
    names = run("docs/guides/tables.md")
    clicks = first(names["clicks"])
    assert clicks["day"][:48:2].tolist() == [*range(23), 0] and clicks["sparse"].shape == (8192, 1)
    assert clicks["dense"][4:6].tolist() == [[0.5, 2], [1.5, 0]]
    assert capsys.readouterr().out == "(64,) int64\n(8, 224, 224, 3)\n"
    assert everything(names["trips"])["riders"].tolist() == [2, 1]
    assert first(towerfeed.Feed(names["arrays"], 4, seed=1))["x"].shape == (4, 3)


def test_sequences(capsys):
    np.concatenate([np.arange(n % 40, -1, -1) for n in range(500)]).astype("u2").tofile("web.bin")
    batch = first(run("docs/guides/sequences.md")["padded"])
    shapes, named = capsys.readouterr().out.split("\n", 1)
    assert shapes == "(8, 2048) (8, 2048)" and named.split()[0].endswith("web.bin")
    np.testing.assert_array_equal(batch["tags"], np.where(batch["tokens_mask"], 7, -100))


def test_own_data():
    names = run("docs/guides/own-data.md")
    images, train = names["images"], first(names["feed"])
    dimmed = (images[train["index"]] * train["gain"][:, None, None, None]).astype("uint8")
    np.testing.assert_allclose(train["image"].sum(2), dimmed.sum(2) / 255, 1e-5)
    test = first(names["feed"].for_evaluation(names["source"]))
    np.testing.assert_allclose(test["image"], images[:128] / 255, 1e-6)
    np.testing.assert_array_equal(names["pairs"].read([3])["image"], images[3:4])
    assert names["simulated"].read([999])["x"].shape == (1, 16)
    batch = first(names["squares"])
    assert [int("".join(map(str, row))) for row in batch["digits"]] == list(batch["index"] ** 2)


def test_preparing(photos, capsys):
    members = []
    for n in range(12):
        about = b'{"score": %.1f, "width": %d, "height": 2}' % (n / 10, 3 if n < 2 else 1)
        fields = {"jpg": builders.png(IMAGES[0]), "json": about, "txt": b"a" * (n + 1)}
        members += [(f"{n}.{field}", content) for field, content in fields.items()]
    builders.save(Path("tars/0.tar"), tar(members))
    lines = [f"{name}/{row}.png,{row * 10}" for row in range(8) for name in ("red", "blue")]
    Path("about.csv").write_text("\n".join(["file,age", *lines]))
    names = run("docs/guides/preparing.md")
    assert capsys.readouterr().out == "9 of 12\n"
    good, aged = first(names["photos"]), first(names["aged"])
    assert [len(text) - 1 for text in good["caption"]] == good["index"].tolist()
    assert good["index"].min() >= 3 and first(names["balanced"])["wide"].sum() == 4
    grouped = first(names["grouped"])
    assert (grouped["tokens_mask"].sum(1) - 1).tolist() == grouped["index"].tolist()
    assert (first(names["packed"])["tokens"] == ord("a")).sum() == 4 * 78
    assert aged["age"].tolist() == [int(path[-5:-4]) * 10 for path in aged["path"]]


def test_mixing(capsys):
    names = run("docs/guides/mixing.md")
    assert capsys.readouterr().out == "[10 90]\n"
    assert first(names["even"])["label"].sum() == 64
    drawn = [batch["label"] for batch in itertools.islice(names["weighted"], 50)]
    assert np.mean(drawn) == pytest.approx(5 * 0.3 / (0.7 + 5 * 0.3), abs=0.02)
    assert (len(names["held_out"]), names["test"].num_examples) == (100, 200)
    assert len(names["both"]) == 21_000


def test_pytorch(photos):
    torch.manual_seed(0)
    names = run("docs/guides/pytorch.md")
    assert names["accuracy"] == 1 and names["trainer"].callback_metrics["right"] == 6
    assert names["x"].shape == (8, 3 * 32 * 32) and names["y"].dtype == torch.int64


def test_transformers(capsys):
    from tests.hf import texts

    texts.save_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts.write_chats("chats.jsonl", 400)
    texts.write_pairs("pairs.jsonl")
    names = run("docs/guides/transformers.md")
    assert "['input_ids', 'labels', 'position_ids', 'use_cache']" in capsys.readouterr().out
    losses = [log["eval_loss"] for log in names["trainer"].state.log_history if "eval_loss" in log]
    assert losses[0] > losses[1] == names["loss"] and len(names["hits"]) == 40
    assert names["scheduler"].scheduler.last_epoch == 2 * names["updates"]
    counted = (names["both"]["labels"] != -100).sum(1)
    assert counted[4:].tolist() == [2] * 4 and (names["chosen"] < names["rejected"]).all()


def test_jax():
    names = run("docs/guides/jax.md")
    np.testing.assert_allclose(names["weights"], 1, atol=0.1)
    assert next(names["batches"])["y"].tolist() == next(names["feed"].numpy(100))["y"].tolist()


def test_keras(named_sets, tmp_path):
    program = "".join(blocks("docs/guides/tensorflow.md"))
    assert "val_loss" in warm.python("-c", f"import os; os.chdir('{tmp_path}')\n{program}")[0]
    assert '"step": 2,' in np.load("mnist-run/checkpoint.npz")["about"].item()


def test_a_program_with_flags(data):
    (program,) = blocks("docs/reference/datasets.md")
    assert warm.python("-c", program, f"--data_dir={data.dir}", "--num_gpus=4")[0] == "4 towers\n"


def test_a_stopped_run_ends_as_an_unbroken_one():
    unbroken = run("docs/guides/resuming.md")
    shutil.rmtree("run")
    exec(blocks("docs/guides/resuming.md")[0].replace("301", "150"), {})
    resumed = run("docs/guides/resuming.md")
    assert resumed["checkpoint"].step == 100 and resumed["error"] == unbroken["error"] < 0.1
    right = next(resumed["train"].numpy(500))["index"]
    np.testing.assert_array_equal(first(resumed["resumed"])["index"], right)


@pytest.mark.filterwarnings("ignore:.*lane")
def test_several_machines(monkeypatch):
    Path("corpus").mkdir()
    write_parquet("corpus/train-0.parquet", pa.table({"x": range(2048)}), 32)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    names = run("docs/guides/machines.md")
    np.testing.assert_array_equal(names["batch"]["x"], first(names["feed"])["x"][256:512])


def test_caching():
    names = run("docs/guides/caching.md")
    batch = first(names["feed"])
    right = [names["embed"]({"text": b"document %d" % n})["embedding"] for n in batch["index"]]
    np.testing.assert_array_equal(batch["embedding"], right)
    assert len(names["items"]) == 100 and list(Path("shared-folder").glob("*/summary"))


def test_text(capsys):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<e>{% endfor %}"
    tokenizer = tokenizers_made.wrapped(
        tokenizers_made.byte_level(), eos_token="<e>", chat_template=template
    )
    tokenizer.save_pretrained(tokenizers_made.SMOL)  # A folder comes before the hub.
    texts = [f"document {n} " * 100 for n in range(5)]
    lines = "\n".join(json.dumps({"text": text}) for text in texts).encode()
    builders.save(Path("web/0.jsonl.gz"), gzip.compress(lines))
    builders.save(Path("code/0.jsonl"), lines)
    asked, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": "hi"}
    Path("chats.jsonl").write_text(json.dumps({"messages": [asked, said]}))
    pair = {"conversations": [asked], "chosen": said, "rejected": said | {"content": "no"}}
    Path("pairs.json").write_text(json.dumps([pair]))
    names = run("docs/guides/text.md")
    assert names["batch"]["targets"].shape == (16, 2048)
    assert names["text"] == texts[names["document"]["row"]]
    for labels, right in [
        (first(names["tuning"])["labels"][0], "hi<e>"),
        (everything(names["pairs"])["rejected_labels"][0], "no<e>"),
    ]:
        assert labels[labels >= 0].tolist() == tokenizer.encode(right)
    assert "0.jsonl" in capsys.readouterr().out


def test_stores(bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", bucket.options)
    for name, value in bucket.options.items():
        monkeypatch.setenv(f"PARTNER_{name.upper()}", value)
    for name in ("ours", "theirs"):
        bucket.server.client.create_bucket(Bucket=name)
        s3.Bucket(bucket.server, name).put("train/cat/0.png", builders.png(IMAGES[0]))
    names = run("docs/guides/stores.md")
    assert first(names["feed"])["part"].sum() == 2 and len(names["small"]) == 1
    assert everything(names["sizes"])["size"].tolist() == [len(builders.png(IMAGES[0]))]
    assert list(Path("downloads").rglob("*.blocks"))


def test_inspecting(photos, capsys):
    run("docs/guides/inspecting.md")
    assert capsys.readouterr().out.count(".png {") == 4 and Path("spike.png").exists()
