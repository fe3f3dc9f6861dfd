"""The kernel that Python calls for every collective."""

from rankwise.backend.shm.kernels import opcodes
from rankwise.backend.shm.kernels.all_reduce import all_reduce
from rankwise.backend.shm.kernels.exchange import exchange
from rankwise.backend.shm.kernels.intrinsics import helper, lane_at
from rankwise.backend.shm.kernels.opcodes import Kind, kind_of
from rankwise.backend.shm.kernels.records import FINISHED, MISMATCHED, REENTERED, WANTS_THREADS
from rankwise.backend.shm.kernels.steps import DISAGREED, meet

for _function in (opcodes.word_of, opcodes.kind_of, opcodes.arithmetic_of, opcodes.root_of, opcodes.patterns):
    helper(_function)  # Python uses them too, without Numba


@helper
def collective(
    lane_address: int, lanes: int, word: int, output: int, output_bytes: int, input: int, input_bytes: int, region: int
) -> int:
    """Run this lane's share of a call that is spread over `lanes`.

    `region` is the `rw.empty` mapping of the input, or of an all-gather's output.
    """
    lane = lane_at(lane_address)
    if lane.busy:
        return REENTERED
    lane.busy = 1
    if kind_of(word) == Kind.BARRIER.value:
        status = MISMATCHED if meet(lane, word, 0, 0, 0, 0, 0) == DISAGREED else FINISHED
    elif kind_of(word) == Kind.ALL_REDUCE.value:
        status = all_reduce(lane, lanes, word, output, output_bytes, region)
    else:
        status = exchange(lane, lanes, word, output, output_bytes, input, input_bytes, region)
    if status == WANTS_THREADS:
        lane.word, lane.output, lane.output_bytes = word, output, output_bytes
        lane.input, lane.input_bytes, lane.region = input, input_bytes, region
    lane.busy = 0
    return status
