"""Runs a command-line program whose users' mistakes print one message and no traceback."""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from absl import flags


def run(main: Callable[[], int | None], usage: str, argv: Sequence[str] | None = None) -> NoReturn:
    """Parses the flags, calls `main` and exits with its result."""
    argv = list(sys.argv if argv is None else argv)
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
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        if extra := flags.FLAGS(argv)[1:]:
            raise ValueError(
                f"Unexpected argument {extra[0]!r}. Write flags as --name=value; see --help."
            )
        sys.exit(main())
    except flags.Error as error:
        sys.exit(f"error: {str(error).rstrip('.')}. See --help.")
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def start_tensorflow(num_gpus: int = 0) -> None:
    """Imports TensorFlow without its start-up noise. With no GPU, makes a logical CPU a tower."""
    with _stderr_discarded():  # Some of it comes whatever TF_CPP_MIN_LOG_LEVEL says.
        import tensorflow as tf

        if num_gpus > 1 and not tf.config.list_physical_devices("GPU"):
            cpus = [tf.config.LogicalDeviceConfiguration()] * num_gpus
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], cpus
            )
        tf.config.list_logical_devices()
