import pytest
import torch

from rankwise.errors import RankwiseError
from rankwise.out_of_memory import explaining_out_of_memory


def test_a_failed_allocation_is_one_line():
    with pytest.raises(RankwiseError, match=r"^Out of memory \(.*bytes.*\)\. Use less\.$"):  # noqa: SIM117
        with explaining_out_of_memory("Use less."):
            torch.empty(1 << 60, dtype=torch.uint8)


def test_the_same_words_from_another_error_pass_through(tmp_path):
    with pytest.raises(RuntimeError), explaining_out_of_memory():
        assert not (tmp_path / "absent").exists()  # sets errno
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
