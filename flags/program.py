"""Runs a command-line program whose users' mistakes print one message and no traceback."""

import contextlib
import functools
import logging
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NoReturn

from absl import flags

from towerfeed.inputs.base.extras import install_command, needs
from towerfeed.inputs.base.messages import warn


def run(main: Callable[[], int | None], usage: str, argv: Sequence[str] | None = None) -> NoReturn:
    """Parses the flags, calls `main` and exits with its result."""

    def without_words(words: list[str]) -> int | None:
        if words:
            raise ValueError(
                f"Unexpected argument {words[0]!r}. Write flags as --name=value; see --help."
            )
        return main()

    run_with_words(without_words, usage, sys.argv if argv is None else argv)


def run_with_words(
    main: Callable[[list[str]], int | None], usage: str, argv: Sequence[str]
) -> NoReturn:
    """As `run`, and `main` gets the arguments that are not flags."""
    if {"-h", "-help", "--help"} & set(argv):
        modules = flags.FLAGS.flags_by_module_dict().items()
        own = [f for module, defined in modules if not module.startswith("absl") for f in defined]
        lines = [f"  --{f.name:<15} {f.help}" + f" [{f.default}]" * bool(f.default) for f in own]
        print(f"{usage.strip()}\n\nFlags:\n" + "\n".join(lines))
        sys.exit(0)
    warn_once = functools.cache(lambda text: print(f"warning: {text}", file=sys.stderr))
    warnings.showwarning = lambda message, *_: warn_once(str(message))
    logging.getLogger("towerfeed").addHandler(logging.StreamHandler())
    logging.getLogger("towerfeed").propagate = False
    logging.getLogger("absl").setLevel(logging.ERROR)
    # That CUDA's libraries are missing is a warning, which level 1 keeps.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1" if _expects_gpus() else "3")
    try:
        sys.exit(main(flags.FLAGS(list(argv))[1:]))
    except flags.Error as error:
        sys.exit(f"error: {str(error).rstrip('.')}. See --help.")
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _expects_gpus() -> bool:
    """Whether NVIDIA's driver is installed, and its GPUs were not hidden on purpose."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and shutil.which("nvidia-smi") is not None


@contextlib.contextmanager
def _stderr_into(file: IO[bytes]) -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


def start_tensorflow(num_gpus: int = 0) -> None:
    """Imports TensorFlow without its start-up noise. With no GPU, makes a logical CPU a tower.

    TensorFlow then takes GPU memory as it needs it, unless TF_FORCE_GPU_ALLOW_GROWTH is false.
    If the machine has GPUs and it finds none, its start-up log is shown, since that says why.
    """
    # Unlike set_memory_growth, this also holds for GPUs that were cut into logical ones.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    with tempfile.TemporaryFile() as log:
        with _stderr_into(log):  # Some of it comes whatever TF_CPP_MIN_LOG_LEVEL says.
            with needs("tensorflow"):
                import tensorflow as tf

            gpus, cpu = (tf.config.list_physical_devices(kind) for kind in ("GPU", "CPU"))
            cpus = tf.config.get_logical_device_configuration(cpu[0]) or cpu
            if not gpus and num_gpus > len(cpus):
                cpus = [tf.config.LogicalDeviceConfiguration()] * num_gpus
                tf.config.set_logical_device_configuration(cpu[0], cpus)
            tf.config.list_logical_devices()
        if not gpus and _expects_gpus():
            log.seek(0)
            print(log.read().decode(errors="replace"), end="", file=sys.stderr)
            warn(
                "TensorFlow sees none of this machine's GPUs. If it lacks CUDA's libraries, run: "
                + install_command("gpu")
            )
