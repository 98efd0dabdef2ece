import numpy as np

from tests.support import ENVIRONMENT, python


def test_the_example_resumes_on_other_devices_as_if_unbroken(data, tmp_path):
    def run(name, steps, devices):
        flags = [f"--data_dir={data.dir}", f"--checkpoint={tmp_path / name}", f"--steps={steps}"]
        environment = ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": str(devices)}
        return python(
            "examples/jax_sharded.py", *flags, "--seed=1", "--batch_size=8", env=environment
        )[0]

    unbroken = run("a.npz", 7, 1)
    run("b.npz", 3, 8)
    assert run("b.npz", 7, 2) == unbroken and unbroken.endswith("on 23 examples\n")
    with np.load(tmp_path / "a.npz") as one, np.load(tmp_path / "b.npz") as two:
        assert one["state"] == two["state"]
        np.testing.assert_allclose(one["out"], two["out"], atol=1e-5)
