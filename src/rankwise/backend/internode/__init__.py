"""Groups whose ranks do not all share memory: shared memory within each host, and Gloo between hosts."""
