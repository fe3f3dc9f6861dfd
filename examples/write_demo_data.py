"""Writes the help topics that ship with Python as a training file and a held-out file, for `make demo`."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
texts = list(dict.fromkeys(topics.values()))
held_out = texts[::20]
(folder / "train.txt").write_text("\n".join(text for text in texts if text not in held_out), encoding="utf-8")
(folder / "held-out.txt").write_text("\n".join(held_out), encoding="utf-8")
