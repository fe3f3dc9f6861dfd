"""One package for each kind of parallelism. They do not import each other; `train/parallelize.py` composes them."""
