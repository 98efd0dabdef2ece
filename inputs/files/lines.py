"""Lines of a UTF-8 text file."""

import io
import re
from collections.abc import Iterator
from typing import IO

from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.files.signatures import ZEROS

MAX_LINE_CHARACTERS = 2**28
_ZEROS = re.compile(r"\0{512}|\0+\Z")  # Less than a disk's block may be part of a token.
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
            chunk += rest
            if "\0" in chunk and (zeros := _ZEROS.search(chunk)):
                if before := chunk[: zeros.start()].split("\n")[:-1]:
                    yield number, before  # A binary file fails here, with a better message.
                number += len(before)
                raise line_error(name, number, f"zeros follow, {ZEROS}", "Fetch or write it again.")
            lines = chunk.removesuffix("\n").split("\n")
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
