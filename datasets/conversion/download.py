"""Checked downloads, through Pooch."""

import os
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.files import storage


class Download(NamedTuple):
    """One file of a split. With no known SHA-256 it must be a zip, whose own CRCs are checked."""

    split: str
    name: str
    sha256: str | None


def fetch(downloads: Sequence[Download], mirrors: Sequence[str], folder: str) -> None:
    """Gets each file that `folder` lacks from the first mirror that has it whole."""
    pooch = optional("pooch", "download")
    pooch.get_logger().setLevel("ERROR")
    http = pooch.HTTPDownloader(progressbar=True, timeout=30, chunk_size=2**16)

    def check(path: str, sha256: str | None) -> None:
        if sha256 is None:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile("a member fails its checksum")
        elif pooch.file_hash(path) != sha256:
            raise ValueError("its checksum is wrong")

    with storage.sole_writer(folder):
        # All are checked first, lest another data set of the same names get some of this one's.
        paths = {os.path.join(folder, download.name): download for download in downloads}
        for path, download in paths.items():
            if (
                download.sha256
                and os.path.exists(path)
                and pooch.file_hash(path) != download.sha256
            ):
                raise DataError(
                    f"{path} is there but is not the official file (it is damaged, unpacked, "
                    "or of another data set). Move or delete it, or drop --download."
                )
        for path, download in paths.items():
            if os.path.exists(path):
                continue
            failures = []
            for url in (mirror + download.name for mirror in mirrors):
                log.info("Downloading %s", url)
                try:
                    with storage.write_atomically(path) as file:
                        http(url, file, None)
                        file.flush()
                        check(file.name, download.sha256)
                    break
                except Exception as error:  # Whatever went wrong, the next mirror may do better.
                    failures.append(f"{url}: {error}")
            else:
                raise DataError(
                    f"Could not download {download.name}. Try again later, or fetch it yourself "
                    f"and put it in {folder}.\n  " + "\n  ".join(failures)
                )
