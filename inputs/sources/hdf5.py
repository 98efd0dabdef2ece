"""The other files that an HDF5 file refers to. HDF5 reads what they lack as a fill value."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.columns.ragged import Ragged
from towerfeed.inputs.files.stores import changed

_PUT_BACK = "Put that file back, or to take the fill value for what is lacking, pass `array[:]`"


class PartFile(NamedTuple):
    """A file of `size` bytes that holds values of the rows from `start` to `stop`."""

    path: str
    size: int
    start: int
    stop: int

    def check(self) -> None:
        """It may grow, as it does while more rows are recorded."""
        if not os.path.isfile(self.path) or os.path.getsize(self.path) < self.size:
            raise changed(self.path)


def _is(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("h5py"), kind, ()))


def checked_members(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses what is closed, a link that leads nowhere, and a group in place of an array."""
    if _is(arrays, "Group") and not arrays.id.valid:  # type: ignore[attr-defined]
        raise ValueError("This HDF5 file is closed. Pass it while it is open.")
    # h5py holds its lock while it iterates, and an error's traceback would keep it so.
    members = dict(arrays.items())
    for name, value in members.items():
        if _is(value, "HLObject") and not value.id.valid:
            raise ValueError(f"The HDF5 file of {name!r} is closed. Pass it while it is open.")
        if _is(value, "Group"):  # NumPy would take its members' names for its rows.
            raise ValueError(
                f"{name!r} in {value.file.filename} is a group. Pass it alone, or a dict of the "
                "arrays that you want, such as {'x': file['train/x']}."
            )
        if isinstance(value, Ragged):
            checked_parts(value.values)
        if value is None and _is(arrays, "Group"):
            group: Any = arrays
            link = group.get(name, getlink=True)
            raise MissingDataError(
                f"{name!r} in {group.file.filename} is a link to {link.path!r} in "
                f"{getattr(link, 'filename', 'that file')}, which is not there. Put it back, or "
                "pass a dict of the other arrays."
            )
    return members


def remedy_for(array: Any) -> str | None:
    """What to do about an array that failed to be read, if the cause is not in its bytes."""
    if not _is(array, "Dataset"):
        return None
    if not array.id.valid:
        return "Keep the file open while it feeds."
    options, h5z = array.id.get_create_plist(), sys.modules["h5py"].h5z
    codes = [options.get_filter(at)[0] for at in range(options.get_nfilters())]
    if lacking := [code for code in codes if not h5z.filter_avail(code)]:
        return f"It needs HDF5's filter {lacking[0]}. Install hdf5plugin, and import it first."
    if array.is_virtual and array.file.mode != "r":
        return "Open the file with mode 'r', or HDF5 opens its parts for writing too."
    return "Check that its parts are those that it was made with." if array.is_virtual else None


def checked_parts(array: Any) -> list[PartFile]:
    """A virtual or externally stored array's files, which must hold all that it takes of them."""
    if not _is(array, "Dataset") or not array.size or array.file.driver == "ros3":
        return []
    return list(_virtual(array, set()) if array.is_virtual else _external(array))


def _lacking(array: Any, path: str, cause: str, remedy: str = _PUT_BACK) -> DataError:
    return (DataError if os.path.isfile(path) else MissingDataError)(
        f"{array.name!r} in {array.file.filename} keeps values in {path}, which {cause}. {remedy}."
    )


def _external(array: Any) -> Iterator[PartFile]:
    prefix = os.fsdecode(array.id.get_access_plist().get_efile_prefix())
    done, row = 0, array.nbytes // len(array) if array.shape else array.nbytes
    for name, offset, size in array.external or ():
        path, size = os.path.abspath(os.path.join(prefix, name)), min(size, array.nbytes - done)
        if not size:
            return
        if not os.path.isfile(path):
            remedy = "Put it there, or start the program with HDF5_EXTFILE_PREFIX=<its folder>"
            raise _lacking(array, path, "does not exist", remedy)
        if (found := os.path.getsize(path)) < offset + size:
            raise _lacking(array, path, f"has only {found} of {offset + size} bytes")
        yield PartFile(path, found, done // row, -(-(done + size) // row))
        done += size


def _virtual(array: Any, seen: set[Any]) -> Iterator[PartFile]:
    h5py = sys.modules["h5py"]
    seen = seen | {array.id}
    for target, name, inner, selected in array.virtual_sources():
        unlimited = _is_unlimited(target)
        if "%b" in name + inner if unlimited else not target.get_select_npoints():
            continue  # With numbered parts, the array ends where they do.
        name, inner = name.replace("%%", "%"), inner.replace("%%", "%")
        file = array.file if name == "." else _opened(array, name)
        path, part = os.path.abspath(file.filename), file.get(inner)
        if not _is(part, "Dataset"):
            raise _lacking(array, path, f"has no array {inner!r}")
        if unlimited:
            enough = True
        elif selected.get_select_type() == h5py.h5s.SEL_ALL:
            enough = part.size >= target.get_select_npoints()
        else:
            last = selected.get_select_bounds()[1]
            enough = len(last) == part.ndim and all(map(int.__lt__, last, part.shape))
        if not enough:
            cause = f"has too small a {inner!r}, of shape {part.shape}"
            raise _lacking(array, path, cause, "Put back the file that it was made with")
        deeper = _virtual(part, seen) if part.is_virtual and part.id not in seen else ()
        paths = [path] * (name != ".") + [each.path for each in (*deeper, *_external(part))]
        whole = (0,), (*array.shape, 0)
        first, last = target.get_select_bounds() if array.shape and not unlimited else whole
        yield from (PartFile(each, os.path.getsize(each), first[0], last[0] + 1) for each in paths)


def _is_unlimited(space: Any) -> bool:
    h5s = sys.modules["h5py"].h5s
    regular = space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return regular and any(h5s.UNLIMITED in each for each in space.get_regular_hyperslab())


def _opened(array: Any, name: str) -> Any:
    """A virtual array's part, from the first place where HDF5 would look for it."""
    h5py, own = sys.modules["h5py"], array.file
    if own.driver == "fileobj":
        remedy = "Open the file by its local path, with its parts beside it"
        raise _lacking(array, name, "HDF5 cannot reach from a file object", remedy)
    folders = [
        *os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep),
        os.fsdecode(array.id.get_access_plist().get_virtual_prefix()),
    ]
    folders = [*filter(None, folders), os.path.dirname(own.filename), ""]
    folders.append(os.path.dirname(os.path.realpath(own.filename)))
    relative = os.path.basename(name) if os.path.isabs(name) else name
    paths = [name] * os.path.isabs(name) + [os.path.join(folder, relative) for folder in folders]
    if not (path := next(filter(os.path.isfile, paths), None)):
        raise _lacking(array, name, "is neither there nor beside it")
    flags = own.id.get_intent() & h5py.h5f.ACC_SWMR_READ
    try:
        return h5py.File(h5py.h5f.open(os.fsencode(path), flags, own.id.get_access_plist()))
    except OSError as error:
        remedy = "Close it where it is being written, or else restore it"
        raise _lacking(array, path, f"cannot be opened ({error})", remedy) from error
