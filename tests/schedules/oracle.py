"""A slow, obvious simulator that shares no code with the real one, and some published cases."""

from rankwise.schedules import Costs

# Qi et al., Zero Bubble Pipeline Parallelism, arXiv 2401.10241: profiled times from Table 9, in microseconds.
SMALL = Costs(18522, 18086, 9337, latency=601, w_memory=0.366412)  # 1.5B parameters, 8 ranks, 24 microbatches
MEDIUM = Costs(29802, 29428, 19530, latency=577, w_memory=0.432432)  # 6.2B parameters, 8 ranks, 32 microbatches


def replay(rows, costs):
    """The makespan and each rank's peak memory. Fails on a deadlock."""
    home = {stage: rank for rank, row in enumerate(rows) for _, stage, _ in row}
    fused = not any(kind == "W" for row in rows for kind, _, _ in row)

    def cost(amount, stage, parts):
        return amount[stage] if isinstance(amount, list) else amount / parts

    ends, clocks, held, peaks = {}, [0] * len(rows), [0] * len(rows), [0] * len(rows)
    pending = [list(map(tuple, row)) for row in rows]
    while any(pending):
        before = len(ends)
        for rank, row in enumerate(pending):
            while row:
                kind, stage, microbatch = row[0]
                inputs = {"F": [("F", stage - 1)], "B": [("F", stage), ("B", stage + 1)], "W": [("B", stage)]}[kind]
                inputs = [(*each, microbatch) for each in inputs if each[1] in home]
                if not all(each in ends for each in inputs):
                    break
                start = max([clocks[rank], *(ends[each] + costs.latency * (home[each[1]] != rank) for each in inputs)])
                amounts = (costs.forward, costs.backward, costs.weight, costs.memory)
                f, b, w, memory = (cost(amount, stage, len(home) / len(rows)) for amount in amounts)
                kept = 0 if fused else memory * cost(costs.w_memory, stage, 1)
                clocks[rank] = ends[row.pop(0)] = start + {"F": f, "B": b + w * fused, "W": w}[kind]
                held[rank] += {"F": memory, "B": kept - memory, "W": -kept}[kind]
                peaks[rank] = max(peaks[rank], held[rank])
        assert len(ends) > before, "deadlock"
    return max(clocks), peaks
