import re
import types

import jax
import pytest

from tests import tensors  # noqa: F401  It sets up TensorFlow's devices.
from towerfeed.commands import check
from towerfeed.inputs.adapters.torch.loader import Cursor

jax.config.update("jax_num_cpu_devices", 8)

FLAGS = types.SimpleNamespace(seconds=0.01)


@pytest.mark.parametrize(("name", "devices"), [("torch", 1), ("jax", 8), ("tensorflow", 1)])
def test_each_framework_passes_on_all_its_devices(name, devices):
    report = check.examine(check.VIEWS[name](), FLAGS.seconds)
    assert not report.fault and len(report.devices.split(",")) == devices
    assert report.steps >= 12 and report.rate > 0 and 0 < report.waiting_share < 1


def test_it_leaves_out_what_is_not_installed_and_needs_no_tensorflow(monkeypatch, capsys, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('none here')")
    monkeypatch.syspath_prepend(tmp_path)  # A spawned process gets this path.
    monkeypatch.setattr(check, "_installed", lambda name: name == "numpy")
    assert check.run(FLAGS) == 0
    first, *others = capsys.readouterr().out.splitlines()
    assert re.match(r"numpy +ok on cpu: \d+ steps match; [\d,]+ images/s; waiting \d+%", first)
    assert [line.split(None, 1)[1] for line in others] == ["not installed"] * 3
    monkeypatch.setattr(check, "_installed", lambda name: name == "tensorflow")
    assert check.run(FLAGS) == 1
    assert re.search("FAILED on its devices: .*none here", capsys.readouterr().out)


def one_wrong_pixel(steps):
    if len(steps) == 6:
        steps[-1]["image"][-1, -1, -1, -1] += 1


def reuse_of_a_held_buffer(steps):
    if len(steps) == 9:
        steps[3]["image"].copy_(steps[-1]["image"])


def reuse_of_an_overwritten_buffer(steps):
    if len(steps) == 9:
        steps[4]["label"].copy_(steps[-1]["label"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_wrong_pixel, "step 5, as it arrived, differs in 'image'"),
        (reuse_of_a_held_buffer, "step 3, after it was held, differs in 'image'"),
        (reuse_of_an_overwritten_buffer, "step 4, after it was overwritten, differs in 'label'"),
    ],
)
def test_a_faulty_loader_fails_the_command(monkeypatch, capsys, fault, message):
    steps, take = [], Cursor.take

    def faulty(cursor):
        steps.append(take(cursor))
        fault(steps)
        return steps[-1]

    monkeypatch.setattr(Cursor, "take", faulty)
    monkeypatch.setattr(check, "_installed", lambda name: name == "torch")
    monkeypatch.setattr(
        check, "_examine_in_subprocess", lambda n, s: check.examine(check.VIEWS[n](), s)
    )
    assert check.run(FLAGS) == 1
    assert f"FAILED on cpu: {message}" in capsys.readouterr().out
