"""Text for benchmarks that needs no download and does not repeat itself: Python's and torch's own source."""

import json
import sysconfig
from pathlib import Path


def documents(megabytes):
    paths, left = sysconfig.get_paths(), megabytes * 1e6
    standard = [file for file in sorted(Path(paths["stdlib"]).rglob("*.py")) if "site-packages" not in file.parts]
    for file in [*standard, *sorted(Path(paths["purelib"], "torch").rglob("*.py"))]:
        text = file.read_text(encoding="utf-8", errors="ignore").replace("\0", "")
        left -= len(text)
        if left < 0:
            return
        yield text
    raise SystemExit(f"This Python has less than {megabytes} MB of source.")


def write_corpus(path, megabytes):
    """As one text, or as a .jsonl with a row for each paragraph."""
    with path.open("w", encoding="utf-8") as file:
        for text in documents(megabytes):
            if path.suffix == ".jsonl":
                file.writelines(json.dumps({"text": part}) + "\n" for part in text.split("\n\n") if part)
            else:
                file.write(text)
    return path
