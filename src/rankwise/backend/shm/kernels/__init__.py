"""The Numba kernels of the shared-memory transport. They work on raw addresses; only `torch_abi.py` knows torch.

One blocking all-reduce passes through:

    torch_abi.fast_collective   reads the tensor's address, size and dtype (or `shm/transport.py` does, in Python)
    collective.collective       dispatches on the opcode
    all_reduce.all_reduce       copies the input into staging slots (`staging.py`)
    barriers.exchange_headers   waits for the peers (`waiting.py`), and checks that they made the same call
    reductions.reduce           sums the ranks' slots
"""
