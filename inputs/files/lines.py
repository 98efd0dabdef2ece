"""Lines of a UTF-8 text file."""

import io
from collections.abc import Iterator
from typing import IO

from towerfeed.inputs.base.errors import DataError

MAX_LINE_CHARACTERS = 2**28
_CHUNK = 2**16  # Larger runs parse more slowly: their arrays leave the cache.


def line_runs(
    stream: IO[bytes], name: str, errors: str = "strict"
) -> Iterator[tuple[int, list[str]]]:
    """Runs of lines, without their ends, each with the number of its first line."""
    text = io.TextIOWrapper(stream, "utf-8-sig", errors)
    number = 1
    try:
        while chunk := text.read(_CHUNK):
            rest = "" if chunk.endswith("\n") else text.readline(MAX_LINE_CHARACTERS)
            lines = (chunk + rest).removesuffix("\n").split("\n")
            if len(rest) == MAX_LINE_CHARACTERS:
                raise line_error(
                    name, number + len(lines) - 1, "it is over 256 MiB", "Break it up."
                )
            yield number, lines
            number += len(lines)
    except UnicodeDecodeError as error:
        raise DataError(
            f"{name} is not UTF-8 text (byte {error.object[error.start]:#x}, in or after line "
            f"{number}). Save it as UTF-8."
        ) from error
    finally:
        text.detach()


def line_error(name: str, number: int, cause: str, remedy: str) -> DataError:
    return DataError(f"{name}, line {number}: {cause}. {remedy}")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")
