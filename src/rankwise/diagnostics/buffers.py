"""The tensors of one call on one rank."""

from collections.abc import Callable

import torch

from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.data import Data

POISON = 0xFF  # in every byte; a NaN in each float dtype


class Buffers:
    """Flat `input` and `output`. They share memory where the collective works in place."""

    def __init__(self, case: Case, rank: int, data: Data, empty: Callable[..., torch.Tensor] = torch.empty) -> None:
        def allocate(blocks: int) -> torch.Tensor:
            flat = empty((blocks * case.count + case.misalign,), dtype=case.dtype, device=data.device)
            return flat[case.misalign :] if case.misalign else flat

        self.case, self.rank, self.data = case, rank, data
        self.output = allocate(data.world if case.entry.gathers else 1)
        if case.entry.overwrites:
            self.input = self.output
        elif case.in_place:
            self.input = self.output[rank * case.count : (rank + 1) * case.count]
        else:
            self.input = allocate(case.input_blocks(data.world))

    def load(self) -> None:
        """Poison the output, so that a write that never arrives shows, and then write the input."""
        only_receives = self.case.collective == "broadcast" and self.rank != self.case.root
        if only_receives or self.output is not self.input:
            self.output.view(torch.uint8).fill_(POISON)
        if not only_receives:
            self.data.fill_input(self.case, self.rank, self.input)
