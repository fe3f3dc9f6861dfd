"""Data parallelism at ZeRO stages 0 to 3. Read `replica.py` first: it shows how the other files fit together."""

from rankwise.data_parallel.aliases import require_no_aliases
from rankwise.data_parallel.changes import as_words
from rankwise.data_parallel.footprint import footprint
from rankwise.data_parallel.module import DataParallel
from rankwise.data_parallel.norms import sum_of_squares
from rankwise.data_parallel.optimizers import require_elementwise
from rankwise.data_parallel.replica import Replica
from rankwise.data_parallel.skips import Skips
from rankwise.data_parallel.weights import Slice

__all__ = [
    "DataParallel",
    "Replica",
    "Skips",
    "Slice",
    "as_words",
    "footprint",
    "require_elementwise",
    "require_no_aliases",
    "sum_of_squares",
]
