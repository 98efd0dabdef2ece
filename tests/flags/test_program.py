import os

import pytest

from tests import warm
from towerfeed.inputs.base.extras import install_command

# TensorFlow logs from C++ when it looks for GPUs. This stands in for that, on a machine with none.
PROGRAM = """
import os, sys, tensorflow as tf
from towerfeed.flags import program
os.environ.update(PATH=os.path.dirname(sys.argv[0]), CUDA_VISIBLE_DEVICES=sys.argv.pop())
os.environ.pop("TF_CPP_MIN_LOG_LEVEL", None)
look = tf.config.list_physical_devices
def noisy(kind):
    os.write(2, b"Cannot dlopen some GPU libraries.\\n")
    return [] if kind == "GPU" else look(kind)
tf.config.list_physical_devices = noisy
def main():
    program.start_tensorflow(3)
    program.start_tensorflow(2)
    names = ["TF_FORCE_GPU_ALLOW_GROWTH", "TF_CPP_MIN_LOG_LEVEL"]
    print(len(tf.config.list_logical_devices("CPU")), *map(os.environ.get, names))
program.run(main, "")
"""


@pytest.mark.parametrize(("driver", "visible"), [(True, "99"), (True, ""), (False, "99")])
def test_the_start_up_log_shows_only_when_it_explains_missing_gpus(tmp_path, driver, visible):
    (tmp_path / "program.py").write_text(PROGRAM)
    if driver:
        os.close(os.open(tmp_path / "nvidia-smi", os.O_CREAT, 0o755))
    out, err = warm.python(tmp_path / "program.py", visible)
    if driver and visible:
        assert out == "3 true 1\n" and "Cannot dlopen" in err and install_command("gpu") in err
    else:
        assert (out, err) == ("3 true 3\n", "")
