"""Text for benchmarks that needs no download and does not repeat itself: Python's and torch's own source."""

import json
import sysconfig
from itertools import cycle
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


def write_chats(path, megabytes):
    """Conversations of uneven length, whose turns are the paragraphs."""
    with path.open("w", encoding="utf-8") as file:
        for text in documents(megabytes):
            parts = [part for part in text.split("\n\n") if part]
            while parts:
                count = 2 + 2 * (len(parts[0]) % 3)
                turns, parts = zip(cycle(("user", "assistant")), parts[:count]), parts[count:]
                file.write(json.dumps({"messages": [{"role": role, "content": each} for role, each in turns]}) + "\n")
    return path
