"""Flash attention, forward and backward, for one thread that takes units of work until none is left.

A unit is one row's key head, with every `parts`-th block of the queries that share it. Scores are held transposed, with
a query in each lane, so the softmax and the mask need nothing across lanes. A *strip* is two vectors of queries: it
visits only the keys from its lowest start to its highest stop. Scores are in base 2.
"""

import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rankwise.ops.attention import tiles
from rankwise.ops.attention.job import INTEGERS, KEY_BLOCK, QUERY_BLOCK, TENSORS, strip_size
from rankwise.ops.attention.tiles import LOG2_E, exp2, multiply_tile, row_bytes, scramble
from rankwise.ops.intrinsics import I8, I32, I64, pointer
from rankwise.ops.packed import VariantCode, fill_zeros, multiply_add, round_up, transpose
from rankwise.ops.simd import F32, Value, Variable
from rankwise.ops.variant import Variant

_LOWEST = -1e30  # the running maximum of a query with no sink, before any key


def make_kernel(variant: Variant, is_backward: bool) -> Callable[[int, int], None]:
    choice = variant.number << 1 | is_backward

    def attend(job: int, scratch: int) -> None:
        _emit(choice, job, scratch)

    attend.__name__ = attend.__qualname__ = f"attend_{choice}"
    return attend


@intrinsic(prefer_literal=True)
def _emit(_typing: Any, choice: Any, job: Any, scratch: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        bits = choice.literal_value
        code = VariantCode(builder, Variant.from_number(bits >> 1))
        (_Backward if bits & 1 else _Forward)(code, *(Value(code, each) for each in arguments[1:])).emit()
        return context.get_dummy_value()

    return types.void(choice, job, scratch), generate


class _Tensor(NamedTuple):
    address: Value
    row_stride: Value
    head_stride: Value
    token_stride: Value
    itemsize: Value

    def at(self, row: Value, head: Value, token: Any = 0) -> Value:
        return self.address + row * self.row_stride + head * self.head_stride + token * self.token_stride


class _Block(NamedTuple):
    """Of queries."""

    row: Value
    head: Value
    first: Value
    size: Value
    low: Value
    high: Value
    """With `low`, the keys that any of them sees."""


class _Pass:
    """What both directions share. Its attributes that are addresses point into the thread's scratch memory."""

    def __init__(self, code: VariantCode, record: Value, scratch: Value) -> None:
        self.code, self._free = code, scratch
        fields = (code.read(record + 8 * at, I64) for at in range(5 * len(TENSORS) + len(INTEGERS)))
        tensors = {name: _Tensor(*(next(fields) for _ in range(5))) for name in TENSORS}
        self.job = job = SimpleNamespace(**tensors, **dict(zip(INTEGERS, fields, strict=True)))
        self._counter = record + 8 * (5 * len(TENSORS) + INTEGERS.index("next_unit"))
        self.scale, self.softcap, self.keep_scale = (
            code.splat(bits.cast("trunc", I32).cast("bitcast", F32))
            for bits in (job.scale, job.softcap, job.keep_scale)
        )
        self.strip, self.tile, self.per_word = strip_size(code.variant), tiles.tile_rows(code), code.variant.per_word
        self.line, self.vectors = 4 * self.strip, (0, 4 * code.lanes)  # the bytes of a strip; its vectors' offsets
        self.all_keys, self.all_queries = round_up(job.keys, KEY_BLOCK), round_up(job.queries, QUERY_BLOCK)
        self.key_row, self.value_row = row_bytes(job.width), row_bytes(job.value_width)
        self.widest_row = self.key_row.max(self.value_row)

        self.keys, self.values = (self.allocate(self.all_keys * row) for row in (self.key_row, self.value_row))
        self.key_numbers = self.allocate(self.all_keys * 4)
        self.starts, self.counts, self.hashes, self.spans = (self.allocate(QUERY_BLOCK * 4) for _ in range(4))
        self.staging, self.queries = self.allocate_block(), self.allocate_block()
        self.scores = self.allocate(KEY_BLOCK * self.line)

    def allocate(self, size: Any) -> Value:
        address, self._free = self._free, self._free + size
        return address

    def allocate_block(self) -> Value:
        return self.allocate(QUERY_BLOCK * self.widest_row)

    def units(self) -> Iterator[tuple[Value, Value, Value]]:
        """The row, key head and part of each unit that this thread takes, with its keys and values packed."""
        code, job = self.code, self.job
        total = job.rows * job.key_heads * job.parts
        for _ in code.range(0, total):
            taken = code.builder.atomic_rmw("add", pointer(code.builder, self._counter.ir), I64(1), "monotonic")
            unit = Value(code, taken)
            with code.when(unit < total):
                row, head = unit // job.parts // job.key_heads, unit // job.parts % job.key_heads
                for target, tensor, width in (self.keys, job.key, job.width), (self.values, job.value, job.value_width):
                    tiles.load_rows(code, target, tensor.at(row, head), *tensor[3:], job.keys, self.all_keys, width)
                for key in code.range(0, self.all_keys):
                    code.write(self.key_numbers + key * 4, key.cast("trunc", I32))
                for key in code.range(0, job.keys.where(job.visible > 0, 0)):  # padding is in no query's range
                    with code.when(code.read(job.visible + row * job.visible_stride + key, I8) < 1):
                        code.write(self.key_numbers + key * 4, code.value(-1, I32))
                yield row, head, unit % job.parts

    def by_depth(self, rows: Value, count: Any, width: Value, distance: int, target: Value) -> Value:
        """Packed rows as the operand of a product whose depth they are."""
        if not self.code.variant.is_paired:
            return rows
        tiles.pair_rows(self.code, target, rows, count, width, distance)
        return target

    def blocks(self, row: Value, key_head: Value, part: Value) -> Iterator[_Block]:
        """Each block of a unit, with its ranges, its dropout hashes and its strips' spans in place."""
        code, job = self.code, self.job
        group, lane = job.heads // job.key_heads, code.value(list(range(code.lanes)), code.integers)
        for item in code.range(part, self.all_queries // QUERY_BLOCK * group, job.parts):
            head, first = key_head * group + item % group, item // group * QUERY_BLOCK
            ranges = job.ranges + row * job.ranges_stride + first * 4
            stream = scramble(scramble(code.splat(job.seed)) + code.splat(row * job.heads + head))
            low, high = Variable(job.keys), Variable(code.value(0))
            for strip in code.range(0, QUERY_BLOCK, self.strip):
                lows, highs = [], []
                for at in (strip * 4 + offset for offset in self.vectors):
                    start = code.read(ranges + at, code.integers).max(0)
                    stop = code.read(ranges + self.all_queries * 4 + at, code.integers).min(code.splat(job.keys))
                    code.write(self.starts + at, start)
                    code.write(self.counts + at, stop.max(start) - start)
                    code.write(self.hashes + at, scramble(stream ^ scramble(code.splat(first + at // 4) + lane)))
                    lows.append(start.where(start < stop, code.splat(self.all_keys)))
                    highs.append(stop.where(start < stop, 0))
                lowest = tiles.reduce(code, "smin", lows[0].min(lows[1])) // self.tile * self.tile
                highest = round_up(tiles.reduce(code, "smax", highs[0].max(highs[1])), self.tile)
                code.write(self.spans + strip * 4, lowest)
                code.write(self.spans + strip * 4 + 8, highest)
                low.set(low.get().min(lowest))
                high.set(high.get().max(highest))
            yield _Block(row, head, first, (job.queries - first).min(QUERY_BLOCK), low.get(), high.get())

    def span(self, strip: Any, base: Value) -> tuple[Value, Value]:
        """The keys that a strip visits in the block of keys at `base`."""
        low, high = (self.code.read(self.spans + strip * 4 + at, I64) for at in (0, 8))
        return low.max(base), high.min(base + KEY_BLOCK)

    def load_block(self, block: _Block, tensor: _Tensor, width: Value, rows: Value, strips: Value) -> None:
        """Pack a block both as `rows` and transposed, as `strips`."""
        source = tensor.at(block.row, block.head, block.first)
        tiles.load_rows(self.code, rows, source, *tensor[3:], block.size, QUERY_BLOCK, width)
        for strip in self.code.range(0, QUERY_BLOCK, self.strip):
            target, source = strips + strip * width * 4, rows + strip * row_bytes(width)
            transpose(self.code, target, self.line, source, row_bytes(width), self.strip, width // self.per_word)

    def store_block(self, block: _Block, tensor: _Tensor, width: Value, strips: Value) -> None:
        for strip in self.code.range(0, QUERY_BLOCK, self.strip):
            target, source = self.staging + strip * row_bytes(width), strips + strip * width * 4
            transpose(self.code, target, row_bytes(width), source, self.line, width, self.strip)
        target = tensor.at(block.row, block.head, block.first)
        tiles.store_rows(self.code, target, *tensor[3:], self.staging, block.size, width)

    def statistics(self, block: _Block, index: int) -> Value:
        """Where a block has its maxima (0), the inverses of its sums (1), and `sum(out * out_grad)` (2)."""
        job = self.job
        return (
            job.statistics + (((block.row * job.heads + block.head) * 3 + index) * self.all_queries + block.first) * 4
        )

    def multiply_keys(self, out: Value, rows: Value, strips: Value, width: Value, strip: Value, *span: Value) -> None:
        """`out[key - low] = rows[key] @ strip`."""
        low, high = span
        for key in self.code.range(low, high, self.tile):
            left, right = (rows + key * row_bytes(width), row_bytes(width), 4), (strips + strip * width * 4, self.line)
            target = out + (key - low) * self.line, self.line
            multiply_tile(self.code, target, left, right, width // self.per_word, keep=False)

    def sum_over_keys(
        self, strips: Value, rows: Value, width: Value, strip: Value, low: Value, high: Value, keep: Any = True
    ) -> None:
        """`strip = keep * strip + rows[low:high].T @ scores`, where `rows` are `by_depth`."""
        for column in self.code.range(0, width, self.tile):
            left = rows + low // self.per_word * row_bytes(width) + column * 4, 4, row_bytes(width)
            out = strips + strip * width * 4 + column * self.line, self.line
            multiply_tile(self.code, out, left, (self.scores, self.line), (high - low) // self.per_word, keep)

    def logit(self, product: Value, key: Value, at: Value, may_cap: bool) -> tuple[Value, Value]:
        """The masked score of the queries at byte `at` of the block, and its natural form's slope by `product`."""
        code = self.code
        score, slope = Variable(product * (self.scale * LOG2_E)), Variable(self.scale)
        if may_cap:
            with code.when(self.job.softcap > 0):
                capped = tiles.tanh(code, product * (self.scale / self.softcap))
                score.set(capped * (self.softcap * LOG2_E))
                slope.set((1 - capped * capped) * self.scale)
        number = code.splat(code.read(self.key_numbers + key * 4, I32))
        is_seen = (number - code.read(self.starts + at, code.integers)).is_below(
            code.read(self.counts + at, code.integers)
        )
        return score.get().where(is_seen, -math.inf), slope.get()

    def dropout_factor(self, key: Value, at: Value) -> Value:
        """A function of the seed and the place alone, so backward finds the same."""
        draw = scramble(self.code.read(self.hashes + at, self.code.integers) ^ self.code.splat(key * 0x9E3779B9)) >> 1
        return self.code.value(0.0, self.code.floats).where(
            draw < self.code.splat(self.job.drop_below), self.keep_scale
        )


class _Forward(_Pass):
    def emit(self) -> None:
        code, job = self.code, self.job
        outs, paired = self.allocate_block(), self.allocate(self.all_keys // 2 * self.value_row)
        for unit in self.units():
            values = self.by_depth(self.values, self.all_keys, job.value_width, 1, paired)
            for block in self.blocks(*unit):
                maxima, sums = self.statistics(block, 0), self.statistics(block, 1)
                self.load_block(block, job.query, job.width, self.staging, self.queries)
                fill_zeros(code, outs, job.value_width * 4 * QUERY_BLOCK)
                sink = Variable(code.value(_LOWEST, F32))
                with code.when(job.sinks > 0):
                    sink.set(sink.get().max(code.read(job.sinks + block.head * 4, F32) * LOG2_E))
                for at in code.range(0, 4 * QUERY_BLOCK, 4 * code.lanes):
                    code.write(maxima + at, code.splat(sink.get()))
                    code.write(sums + at, code.value(1.0, code.floats))

                for base in code.range(block.low, block.high, KEY_BLOCK):
                    for strip in code.range(0, QUERY_BLOCK, self.strip):
                        low, high = self.span(strip, base)
                        with code.when(low < high):
                            self.multiply_keys(self.scores, self.keys, self.queries, job.width, strip, low, high)
                            keep = self._softmax(maxima, sums, strip, low, high)
                            self.sum_over_keys(outs, values, job.value_width, strip, low, high, keep)

                for strip in code.range(0, QUERY_BLOCK, self.strip):
                    for offset in self.vectors:
                        inverse = 1 / code.read(sums + strip * 4 + offset)
                        code.write(sums + strip * 4 + offset, inverse)
                        for column in code.range(0, job.value_width):
                            place = outs + strip * job.value_width * 4 + column * self.line + offset
                            code.write(place, code.read(place) * inverse)
                self.store_block(block, job.out, job.value_width, outs)

    def _softmax(self, maxima: Value, sums: Value, strip: Value, low: Value, high: Value) -> list[Value]:
        """Turn the products into weights under the new maxima. Returns the factors for all that was summed before."""
        code, job, places = self.code, self.job, [strip * 4 + offset for offset in self.vectors]
        before = [code.read(maxima + at) for at in places]
        highest = [Variable(each) for each in before]
        for may_cap in code.branches(job.softcap > 0):
            for key in code.range(low, high):
                for offset, at, running in zip(self.vectors, places, highest, strict=True):
                    place = self.scores + (key - low) * self.line + offset
                    score, _ = self.logit(code.read(place), key, at, may_cap)
                    code.write(place, score)
                    running.set(running.get().max(score))
        after, totals = [each.get() for each in highest], [Variable(code.value(0.0, code.floats)) for _ in places]
        for drops in code.branches(job.drop_below > 0):
            for key in code.range(low, high, 2):
                for offset, at, maximum, total in zip(self.vectors, places, after, totals, strict=True):
                    place = self.scores + (key - low) * self.line + offset
                    pair = [exp2(code, code.read(place + step * self.line) - maximum) for step in range(2)]
                    total.set(total.get() + (pair[0] + pair[1]))
                    if drops:
                        pair = [weight * self.dropout_factor(key + step, at) for step, weight in enumerate(pair)]
                    target = self.scores + (key - low) // self.per_word * self.line + offset
                    tiles.store_words(code, target, self.line, *pair)
        keep = [exp2(code, old - new) for old, new in zip(before, after, strict=True)]
        for at, maximum, total, factor in zip(places, after, totals, keep, strict=True):
            code.write(maxima + at, maximum)
            code.write(sums + at, code.read(sums + at).multiply_add(factor, total.get()))
        return keep


class _Backward(_Pass):
    def __init__(self, code: VariantCode, record: Value, scratch: Value) -> None:
        super().__init__(code, record, scratch)
        self.weight_grads = self.allocate(KEY_BLOCK * self.line)
        # The weights and the products' gradients of a whole block, a row for each key, with queries as the depth.
        self.weights, self.product_grads = (self.allocate(KEY_BLOCK * QUERY_BLOCK * 4) for _ in range(2))

    def emit(self) -> None:
        code, job = self.code, self.job
        out_grads, query_grads, query_rows, out_grad_rows, *paired = (self.allocate_block() for _ in range(6))
        key_grads, value_grads = (self.allocate(self.all_keys * row) for row in (self.key_row, self.value_row))
        paired_keys = self.allocate(self.all_keys // 2 * self.key_row)
        for row, key_head, part in self.units():
            keys = self.by_depth(self.keys, self.all_keys, job.width, 1, paired_keys)
            fill_zeros(code, key_grads, self.all_keys * (self.key_row + self.value_row))
            for block in self.blocks(row, key_head, part):
                self.load_block(block, job.query, job.width, query_rows, self.queries)
                self.load_block(block, job.out_grad, job.value_width, out_grad_rows, out_grads)
                self.load_block(block, job.out, job.value_width, self.staging, query_grads)
                self._sum_products(self.statistics(block, 2), query_grads, out_grads)
                fill_zeros(code, query_grads, job.width * 4 * QUERY_BLOCK)
                queries = self.by_depth(query_rows, QUERY_BLOCK, job.width, code.lanes, paired[0])
                grads = self.by_depth(out_grad_rows, QUERY_BLOCK, job.value_width, code.lanes, paired[1])

                for base in code.range(block.low, block.high, KEY_BLOCK):
                    end = block.high.min(base + KEY_BLOCK)
                    for strip in code.range(0, QUERY_BLOCK, self.strip):
                        low, high = self.span(strip, base)
                        self._clear_outside(strip, base, low.min(end), high.max(low), end)
                        with code.when(low < high):
                            self.multiply_keys(self.scores, self.keys, self.queries, job.width, strip, low, high)
                            self.multiply_keys(
                                self.weight_grads, self.values, out_grads, job.value_width, strip, low, high
                            )
                            self._softmax_grad(block, strip, base, low, high)
                            self.sum_over_keys(query_grads, keys, job.width, strip, low, high)
                    self._sum_over_queries(value_grads, self.weights, grads, job.value_width, base, end)
                    self._sum_over_queries(key_grads, self.product_grads, queries, job.width, base, end)
                self.store_block(block, job.query_grad, job.width, query_grads)

            results = (job.key_grad, key_grads, job.width), (job.value_grad, value_grads, job.value_width)
            for tensor, source, width in results:
                tiles.store_rows(code, tensor.at(part * job.rows + row, key_head), *tensor[3:], source, job.keys, width)

    def _sum_products(self, target: Value, outs: Value, out_grads: Value) -> None:
        code, width = self.code, self.job.value_width
        for strip in code.range(0, QUERY_BLOCK, self.strip):
            totals = [Variable(code.value(0.0, code.floats)) for _ in self.vectors]
            for column in code.range(0, width // self.per_word):
                for offset, total in zip(self.vectors, totals, strict=True):
                    at = strip * width * 4 + column * self.line + offset
                    total.set(multiply_add(code, code.read(outs + at), code.read(out_grads + at), total.get()))
            for offset, total in zip(self.vectors, totals, strict=True):
                code.write(target + strip * 4 + offset, total.get())

    def _place(self, key: Value, strip: Value) -> Value:
        """In `weights` and `product_grads`, for a key counted from its block's first."""
        return (key * QUERY_BLOCK + strip) * (4 // self.per_word)

    def _clear_outside(self, strip: Value, base: Value, low: Value, high: Value, end: Value) -> None:
        zero = self.code.value(0.0, self.code.floats)
        for span in (base, low), (high, end):
            for key in self.code.range(*span):
                for table in (self.weights, self.product_grads):
                    tiles.store_words(self.code, table + self._place(key - base, strip), self.vectors[1], zero, zero)

    def _softmax_grad(self, block: _Block, strip: Value, base: Value, low: Value, high: Value) -> None:
        code, job = self.code, self.job
        statistics = [self.statistics(block, index) for index in range(3)]

        def element(key: Value, offset: int, has_options: bool) -> tuple[Value, Value]:
            at, place = strip * 4 + offset, (key - low) * self.line + offset
            maximum, inverse, expected = (code.read(each + at) for each in statistics)
            score, slope = self.logit(code.read(self.scores + place), key, at, has_options)
            weight, grad = exp2(code, score - maximum) * inverse, code.read(self.weight_grads + place)
            if not has_options:
                return weight, weight * (grad - expected) * slope
            factor = self.dropout_factor(key, at)
            return weight * factor, weight * (grad * factor - expected) * slope

        for has_options in code.branches((job.softcap | job.drop_below) > 0):
            for key in code.range(low, high, self.per_word):
                grads = []
                for each in (key + step for step in range(self.per_word)):
                    weights, products = zip(
                        *(element(each, offset, has_options) for offset in self.vectors), strict=True
                    )
                    for table, pair in (self.weights, weights), (self.product_grads, products):
                        tiles.store_words(code, table + self._place(each - base, strip), self.vectors[1], *pair)
                    grads.append(products)
                for offset, column in zip(self.vectors, zip(*grads, strict=True), strict=True):
                    target = self.scores + (key - low) // self.per_word * self.line + offset
                    if code.variant.is_paired:
                        tiles.store_words(code, target, 0, *column)
                    else:
                        code.write(target, *column)

    def _sum_over_queries(self, out: Value, table: Value, rows: Value, width: Value, base: Value, end: Value) -> None:
        """`out[key] += table[key - base] @ rows`, from the first strip that visits the key to the last."""
        code, stride = self.code, row_bytes(width)
        for key in code.range(base, end, self.tile):
            first, last = code.value(QUERY_BLOCK), code.value(0)
            for strip in range(0, QUERY_BLOCK, self.strip):
                low, high = self.span(strip, base)
                visits = (key + 1 > low) & (key < high)
                first, last = first.min(strip).where(visits, first), last.max(strip + self.strip).where(visits, last)
            with code.when(first < last):
                for column in code.range(0, width * 4, self.line):
                    left = table + self._place(key - base, first), QUERY_BLOCK * 4 // self.per_word, 4
                    right = rows + first // self.per_word * stride + column, stride
                    multiply_tile(
                        code, (out + key * stride + column, stride), left, right, (last - first) // self.per_word
                    )
