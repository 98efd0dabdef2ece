"""The benchmark runs. Its figures mean nothing at this size, so none is checked."""

from PIL import Image

from tests import support, warm
from tests.builders import save

# Each of its many feeds would fill 150 MB for the few steps that are taken here.
PROGRAM = """
import runpy
from towerfeed.inputs.runtime import producer
producer._CALL_STEPS = 1
from benchmarks import images
images.TOWERS = 2
runpy.run_module("benchmarks", run_name="__main__")
"""


def test_it_reports_each_installed_peer_and_draws_the_plot(tmp_path):
    save(tmp_path / "mock_peer.py", b"""print('{"images_per_s": 7000}')""")
    save(tmp_path / "absent_peer.py", b"import absent")
    flags = ["--rounds=1", "--seconds=0.01", "--scale=0.001", f"--plot={tmp_path}/plot.png"]
    only = "--only=loaders,towers,datasets,training,mixing,own_data"
    out, err = warm.python("-c", PROGRAM, *flags, only, f"--peers={tmp_path}")
    assert "| cifar10: mock | 7 |" in out and "left out: absent" in err
    assert out.count("| Median |") == 6
    assert Image.open(tmp_path / "plot.png").width > 500


WITHOUT_TENSORFLOW = """
import os, runpy, sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "tensorflow_datasets"]))
from towerfeed.inputs.runtime import producer
producer._CALL_STEPS = 1
os.environ["CUDA_VISIBLE_DEVICES"] = "99"
try:
    runpy.run_module("benchmarks", run_name="__main__")
finally:
    print("GPUs:", os.environ["CUDA_VISIBLE_DEVICES"])
"""


def test_sections_that_need_no_tensorflow_run_without_it_and_hide_no_gpu():
    flags = ["--rounds=1", "--seconds=0.01", "--scale=0.001", "--only=sampling,photo_folder"]
    out, _ = support.python("-c", WITHOUT_TENSORFLOW, *flags)
    assert out.count("| Median |") == 2 and out.endswith("GPUs: 99\n")


def test_the_sections_on_own_code_tokens_and_stores_run():
    names = ["own_steps", "deriving", "json_files", "weighted_mixture", "packing", "many_documents"]
    names += ["bucket", "hub", "criteo"]
    flags = ["--rounds=1", "--seconds=0.01", "--scale=0.001", f"--only={','.join(names)}"]
    out, _ = support.python("-c", WITHOUT_TENSORFLOW, *flags)
    assert out.count("| Median |") == len(names)
