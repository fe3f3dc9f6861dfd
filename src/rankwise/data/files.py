"""From what a user calls a corpus (a file, a folder, a glob or a hub dataset) to its files."""

import glob
import re
from pathlib import Path

from rankwise.errors import InputError

_FORMATS = {
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("xlsx", "bz2", "xz", "zip", "tar", "tgz"), "archive"),
}
# What `datasets` and the hub keep beside the data.
_METADATA = re.compile(r"(readme|license)(\.\w+)?|state\.json|dataset_infos?\.json", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<config>[\w.-]+))?(:(?P<split>[\w.]+))?")


def format_in_name(path: Path) -> str | None:
    """By the last known ending, which a shard's number or a compression's ending may follow."""
    known = [ending for ending in re.findall(r"\.([a-z]+2?)(?![a-z])", path.name.lower()) if ending in _FORMATS]
    return _FORMATS[known[-1]] if known else None


def format_of_ending(path: Path) -> str:
    """As corpus version 1 chose it."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix[1:], "text")


def is_hub_name(name: Path) -> bool:
    """OWNER/NAME[@CONFIG][:SPLIT], unless it looks like a mistyped path."""
    match = _HUB_NAME.fullmatch(str(name))
    return match is not None and not (Path(match["owner"]).exists() or format_in_name(name))


def find_files(name: Path, split: str) -> list[Path]:
    """`split` is the one to fetch of a hub dataset whose name gives none."""
    return _download(name, split) if is_hub_name(name) else local_files(name)


def local_files(name: Path) -> list[Path]:
    """In an order that is the same on every host. A hub dataset has none."""
    if is_hub_name(name):
        return []
    if name.is_dir():
        return _files_in(name)
    if name.is_file():
        return [name]
    if name.exists():
        raise InputError(f"{name} is not a regular file. Write the data to one first.")
    if matches := [Path(match) for match in sorted(glob.glob(str(name), recursive=True))]:
        files = (file for match in matches for file in (_files_in(match) if match.is_dir() else [match]))
        return list(dict.fromkeys(files))
    raise InputError(
        f"No file matches {name}." if glob.has_magic(str(name)) else f"The data file {name} does not exist."
    )


def _files_in(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        raise InputError(f"{folder} holds several splits of a dataset. Name one, such as {folder / 'train'}.")
    if (folder / "config.json").exists():
        raise InputError(f"{folder} is a folder with a model's config.json. Name the data's own files or folder.")
    visible = (folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True)))
    files = [file for file in visible if file.is_file() and format_in_name(file) and not _METADATA.fullmatch(file.name)]
    if not files:
        raise InputError(f"{folder} has no text, JSON, Parquet, Arrow or CSV file. Name its files, or give a glob.")
    return files


def _download(name: Path, split: str) -> list[Path]:
    parts = _HUB_NAME.fullmatch(str(name))
    assert parts
    fault = f"{name} is not a file or folder here, and"
    try:
        import datasets
    except ImportError:
        raise InputError(f"{fault} a hub dataset needs `pip install datasets`.") from None
    try:
        dataset = datasets.load_dataset(parts["name"], parts["config"], split=parts["split"] or split)
    except Exception as error:  # datasets and its HTTP client share no base class
        raise InputError(f"{fault} cannot be fetched as a hub dataset (OWNER/NAME[@CONFIG][:SPLIT]): {error}") from None
    return [Path(file["filename"]) for file in dataset.cache_files]
