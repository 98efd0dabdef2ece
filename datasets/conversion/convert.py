"""What the conversion scripts share."""

from collections.abc import Sequence

from towerfeed.datasets.conversion import download
from towerfeed.flags import converter, program
from towerfeed.inputs.base.errors import MissingDataError
from towerfeed.inputs.catalog.registry import Dataset, SplitNotFoundError
from towerfeed.inputs.records.writer import write_tables


def convert(
    dataset: Dataset,
    options: converter.ConvertOptions,
    downloads: Sequence[download.Download] = (),
    mirrors: Sequence[str] = (),
) -> None:
    """Converts each split that it finds. They all replace the earlier records at once."""
    if options.split not in (None, *dataset.splits):
        raise ValueError(
            f"--split must be one of {', '.join(dataset.splits)}, not {options.split!r}."
        )
    splits = [options.split] if options.split else list(dataset.splits)
    if options.download:
        wanted = [file for file in downloads if file.split == options.split or not options.split]
        if not options.split:  # It only repeats two other splits.
            wanted = [file for file in wanted if file.split != "train_and_validation"]
        download.fetch(wanted, options.mirrors or mirrors, options.data_dir)
    sources, absent = {}, {}
    for split in splits:
        try:
            sources[f"{dataset.name}-{split}"] = dataset.open_split(options.data_dir, split)
        except MissingDataError as error:
            absent[split] = error
    if not sources:
        raise max(absent.values(), key=lambda error: not isinstance(error, SplitNotFoundError))
    write_tables(sources, options.output_dir, options.compression, options.max_shard, progress=True)
    for split, reason in absent.items():
        lone = not isinstance(reason, SplitNotFoundError)
        print(f"Skipped {split}: {reason if lone else 'not found.'}")
    for table, source in sources.items():
        print(f"Wrote {table}: {len(source)} rows from {source.name} to {options.output_dir}")


def main(dataset: Dataset, downloads: Sequence[download.Download], mirrors: Sequence[str]) -> None:
    converter.define_converter_flags()
    program.run(
        lambda: convert(dataset, converter.options_from_flags(), downloads, mirrors),
        f"Converts {dataset.name} to TFRecords.",
    )
