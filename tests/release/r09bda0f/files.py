"""The recording's archive of inputs, records and indexes. It repeats itself, so it packs well."""

import shutil
import tarfile

ARCHIVE, INDEX = "files.tar.xz", ".towerfeed-index"


def pack(folder, recording):
    def anonymous(member):
        return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(recording / ARCHIVE, "w:xz") as archive:
        archive.add(folder, "indexed", filter=anonymous)


def unpack(recording, root):
    """The folder of the files, with no index. `indexed`, beside it, has them with their indexes."""
    with tarfile.open(recording / ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    return copy(root / "indexed", root / "files", without=INDEX)


def copy(folder, target, without=""):
    """The copies have new times."""
    return shutil.copytree(
        folder, target, ignore=shutil.ignore_patterns(without), copy_function=shutil.copyfile
    )
