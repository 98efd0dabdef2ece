"""`towerfeed info`: what was found and why."""

import logging

import numpy as np
from absl.flags import FlagValues

from towerfeed.commands import target
from towerfeed.datasets.images.images import Images
from towerfeed.datasets.media.media_files import MediaFiles
from towerfeed.flags import options_from_flags
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.catalog import registry
from towerfeed.inputs.catalog.load import load_options
from towerfeed.inputs.catalog.pairs import Pairs
from towerfeed.inputs.columns.roles import column_with
from towerfeed.inputs.columns.schema import Role, describe
from towerfeed.inputs.files import storage
from towerfeed.inputs.inspect.captions import printable
from towerfeed.inputs.pictures import batch
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.record_table import IndexedTable, RecordTable
from towerfeed.inputs.sources.source import Source

_LISTED_CLASSES = 20


def run_on(flags: FlagValues, sources: target.Sources) -> int:
    for title, source in sources.items():
        if isinstance(source, RecordTable):
            source.check_sizes()
        access = source.access
        units = "" if access.units is None else f" ({len(access.units) - 1} of them)"
        lines = [
            f"{title}: {len(source)} rows of about {source.row_bytes:,} bytes",
            f"  read     {access.how.value}{units}",
            f"  stored   {describe(source.schema)}",
        ]
        for name, files in target.pictures_in(target.sampled_files(source)).items():
            sizes, failed = batch.sizes(files)
            sides = [f"{w} x {h}" for row, (h, w) in enumerate(sizes) if row not in failed]
            lines.append(f"  images   {name}, such as {', '.join([*dict.fromkeys(sides)][:3])}")
        if classes := _classes(source):
            lines.append(f"  classes  {classes}")
        print("\n".join(map(printable, lines)))
    return 0


def _classes(source: Source) -> str:
    """The rows of each class, if counting them does not mean reading a large source whole."""
    names, columns = source.classes or [], source.schema
    integers = {name: c for name, c in columns.items() if c.dtype.kind in "iu" and not c.shape}
    if not (key := column_with(integers, Role.LABEL)):
        return ""
    if not (isinstance(source, (Images, MediaFiles, IndexedTable)) or source.access.fits):
        return ", ".join(names[:_LISTED_CLASSES]) + ", ..." * (len(names) > _LISTED_CLASSES)
    labels, counts = np.unique(source.read_columns([key])[key], return_counts=True)
    found = dict.fromkeys(range(len(names)), 0) | dict(zip(labels.tolist(), counts, strict=True))
    listed = [f"{names[k] if 0 <= k < len(names) else k}: {n}" for k, n in found.items()]
    if len(listed) > _LISTED_CLASSES:
        least, most = min(found.values()), max(found.values())
        listed[_LISTED_CLASSES:] = [f"... ({len(found)} classes of {least} to {most} rows)"]
    return ", ".join(listed)


def run(flags: FlagValues) -> int:
    particular = flags["dataset"].present or flags.num_targets != 1 or flags.shuffled
    names = [flags.dataset] if particular else registry.names()
    splits = [flags.split] if flags.split else ["train", "test"]
    shown = _own_tables(storage.normalise(flags.data_dir))
    absent: list[Exception] = []
    broken: list[Exception] = []
    for name in names:
        for split in splits:
            try:
                _describe(flags, name, split)
                shown += 1
            except registry.SplitNotFoundError as error:
                absent.append(error)
            except DataError as error:
                broken.append(error)
    if not shown:
        raise (broken + absent)[0]
    for problem in broken:
        print(f"Not usable: {problem}")
    return int(any(not isinstance(problem, MissingDataError) for problem in broken))


def _own_tables(folder: str) -> int:
    """Lists the tables that no data set claims."""
    claimed = tuple(f"{name}-" for name in registry.names())
    own = {
        name: entry for name, entry in manifest.read(folder).items() if not name.startswith(claimed)
    }
    for name, entry in own.items():
        print(f"{name}: {entry.rows} rows, for from_records\n  stored   {describe(entry.schema)}")
    return len(own)


def _describe(flags: FlagValues, name: str, split: str) -> None:
    reasons: list[str] = []

    def listener(record: logging.LogRecord) -> bool:
        """The reason is what the loader itself logs, so the two cannot disagree."""
        reasons.append(record.getMessage())
        return False

    # Other data sets would warn about a --shift or --pad that was not meant for them.
    ignored = {"shift": None, "pad": 0} if not flags["dataset"].present else {}
    ignored = {key: value for key, value in ignored.items() if key not in registry.get(name).takes}
    level = log.level
    log.setLevel(logging.INFO)
    log.addFilter(listener)
    try:
        feed = load_options(options_from_flags(split, flags, dataset=name, seed=0, **ignored))
    finally:
        log.removeFilter(listener)
        log.setLevel(level)
    source, schedule = feed.source, feed._schedule
    singles = source.singles if isinstance(source, Pairs) else source
    labels = singles.read_columns(["label"])["label"]
    counts = np.bincount(labels, minlength=schedule.chain.constants["num_classes"])
    held = "in memory" if source.access.fits and not flags.shuffle_bytes else "in windows"
    print(f"{name} {split}: {feed.num_examples} rows, {held}")
    print("".join(f"  {reason}\n" for reason in dict.fromkeys(reasons)), end="")
    print(f"  stored   {describe(singles.schema)}")
    print(f"  fed      {describe(schedule.schema)}")
    print("  classes  " + ", ".join(f"{label}: {count}" for label, count in enumerate(counts)))
