"""Looks at data as a training binary would see it.

Usage: towerfeed COMMAND --data_dir=D [flags]

  info     What was found and why: rows, shapes and class counts.
  show     Draws one step, as each tower gets it, to --output.
  verify   Checks every checksum and count. Exits with 1 if anything is damaged.
  bench    Measures the rate of the feed.
"""

import importlib
import sys

from absl import flags

from towerfeed.flags import define_input_flags, program

_COMMANDS = ("info", "show", "verify", "bench")


def main() -> None:
    define_input_flags()
    flags.DEFINE_string("split", None, "train or test; show and bench use train.")
    flags.DEFINE_integer("step", 0, "show: the step to draw.", 0)
    flags.DEFINE_string("output", "grid.png", "show: the picture to write.")
    flags.DEFINE_float("seconds", 3, "bench: how long to measure.", 0.01)
    arguments = sys.argv[1:] or ["--help"]
    command = next((word for word in arguments if word in _COMMANDS), None)
    if command:
        arguments.remove(command)

    def run() -> int:
        if command is None:
            raise ValueError(f"Name a command: {', '.join(_COMMANDS)}. See --help.")
        if not flags.FLAGS.data_dir:
            raise ValueError("--data_dir is required: the folder that holds the data.")
        return importlib.import_module(f"towerfeed.commands.{command}").run(flags.FLAGS)

    program.run(run, __doc__, [sys.argv[0], *arguments])


if __name__ == "__main__":
    main()
