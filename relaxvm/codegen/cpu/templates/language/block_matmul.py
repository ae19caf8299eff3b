"""A matmul with weights of 4 or 8 bits, which are decoded in registers.

An item of the parallel loop multiplies a block of rows by one panel. For one row or a few, that is a single pass over
the weights, at the speed of memory. Each block of weights gives subtotals, which its scales then multiply.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.dot_instructions import Form
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.lines.line import combined
from relaxvm.codegen.cpu.lines.row import reduce_along
from relaxvm.codegen.cpu.planes import fill_plane
from relaxvm.codegen.cpu.templates import tiling
from relaxvm.codegen.cpu.templates.microkernel import Microkernel, panel_columns
from relaxvm.codegen.cpu.templates.prefetch import LINE_BYTES
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Element, Workload, matrix_at
from relaxvm.codegen.tir.nodes import Dot, HalfDot, Lane, Load, Prefetch, Products, Var
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Node
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Const, Expr
from relaxvm.ir.weight_formats.block_panels import BlockPanels
from relaxvm.ir.weight_formats.panels import Column, WeightFormat
from relaxvm.transform.block_weights import block_weights_of
from relaxvm.transform.packing import block_format

Totals = dict[tuple[int, int], Var]  # by row and vector

_VECTORS = 2  # in a panel
_WORDS_PER_ITERATION = 4
_PREFETCH_BYTES = 4096  # how far ahead
_ROWS_WORTH_EXPANDING = 12
_LOW_NIBBLES, _SIGN_BITS, _TWO_ONES = 0x0F0F0F0F, 0x80808080 - 2**32, 0x00010001


def block_matmul(k: CpuBuilder, workload: Workload) -> None:
    assert workload.anchor is not None
    weight_format = ops.format_of(workload.anchor.inputs[1])
    assert isinstance(weight_format, BlockPanels)
    (_IntegerProduct if _byte_type(weight_format, k.cpu) else _FloatProduct)(k, workload).emit()


def _byte_type(weight_format: BlockPanels, cpu: Cpu) -> str | None:
    """The type as which a dot product takes the codes, if one may be used and is exact."""
    dot = cpu.native_dot("uint8") or cpu.native_dot("int8")
    if dot is None or not weight_format.allows_int8 or (weight_format.bits == 8 and dot.can_saturate):
        return None
    return dot.dtype


class _Product(ABC):
    tile_rows: int
    bytes_per_input: int  # once it is staged

    def __init__(self, k: CpuBuilder, workload: Workload) -> None:
        node = workload.anchor
        assert node is not None
        panels = workload.panels(node.inputs[1])
        assert panels is not None and isinstance(panels.format, BlockPanels)
        self.k, self.workload, self.panels, self.format = k, workload, panels, panels.format
        self.x, (*self.row_shape, self.columns) = workload.operand(node.inputs[0]), node.output.shape
        self.depth, self.padded_depth = ops.matmul_depth(node), self.format.blocks * self.format.block
        self.lane = Lane(k.cpu.lanes("float32"))
        self.tile = tiling.Tile(self.tile_rows, _VECTORS, self.lane.width)
        fitting = k.cpu.l2_bytes * 3 // 8 // (self.padded_depth * self.bytes_per_input)
        self.all_rows = dims.product(self.row_shape)
        self.height = tiling.even_block(self.all_rows, min(max(fitting, 4 * self.tile_rows), 256), self.tile_rows)
        self.totals = matrix_at(k.scratch("totals", "float32", self.height * self.tile.width)[0], self.tile.width)

    def emit(self) -> None:
        k, count = self.k, self.panels.shape[1]
        staged = k.var("staged", scalar.index_value(-1))
        cycles = (self.all_rows + 8) * count * self.padded_depth // 4
        with k.parallel([dims.ceildiv(self.all_rows, self.height), count], cycles) as (block, panel):
            top = k.let("top", block * self.height)
            rows = k.let("rows", dims.clamp(self.all_rows - top, 0, self.height))
            with k.if_changed(staged, block):
                self.stage(top, rows)
            self.panel = self.panels.start(0, panel)
            self.multiply(rows)
            self._finish(top, rows, panel)

    @abstractmethod
    def stage(self, top: Dim, rows: Dim) -> None:
        """Puts the rows in scratch, in the form that `add_block` reads."""

    def copy_rows(self, start: Load, top: Dim, rows: Dim) -> None:
        """As floats, padded with zeros to whole blocks."""
        place = matrix_at(start, self.padded_depth)

        def element(row: Dim, step: Dim) -> Element:
            return Element(place(row, step), self.x[*dims.unflatten(top + row, self.row_shape), step])

        fill_plane(self.k, rows, self.depth, element)
        zero, padding = Const("float32", 0), self.padded_depth - self.depth
        fill_plane(self.k, rows, padding, lambda row, step: Element(place(row, self.depth + step), zero))

    def multiply(self, rows: Dim) -> None:
        """Whole tiles, and then the rest in powers of two."""
        k, height = self.k, self.tile_rows
        for tile in k.range("tile", rows // height):
            self._multiply_tile(tile * height, height)
        rest = rows % height
        for size in (1 << bit for bit in reversed(range((height - 1).bit_length()))):
            with k.if_positive(rest // size % 2):
                self._multiply_tile(rows - rest % (2 * size), size)

    def _multiply_tile(self, top: Dim, rows: int) -> None:
        k = self.k
        totals = self.zeros("total", "float32", rows)
        for block in k.range("block", self.format.blocks):
            self.add_block(totals, top, block)
        for (row, vector), total in totals.items():
            k.assign(self.totals(top + row, vector * self.lane.width + self.lane), total)

    @abstractmethod
    def add_block(self, totals: Totals, top: Dim, block: Dim) -> None: ...

    def zeros(self, name: str, dtype: str, rows: int) -> Totals:
        cells = itertools.product(range(rows), range(_VECTORS))
        return {cell: self.k.var(name, Const(dtype, 0), self.lane) for cell in cells}

    def column(self, vector: int) -> Column:
        return lambda word: matrix_at(self.panel, self.tile.width)(word, vector * self.lane.width + self.lane)

    def iterations(self, block: Dim, is_unrolled: bool = True) -> Iterator[Iterator[tuple[Dim, list[Var]]]]:
        """Loops over a block, a few words at a time. Each word comes with the position of its first code."""
        k, count = self.k, self.format.block // self.format.codes_per_word
        unroll = tiling.largest_divisor(count, _WORDS_PER_ITERATION)
        iterations = self.format.blocks * count // unroll
        # The prefetches keep pace with the whole panel, so that they also fetch the next one's scales.
        pace = dims.estimate(dims.ceildiv(self.panels.shape[2] * self.tile.width, iterations))
        for outer in k.range("words", count // unroll):
            iteration = block * (count // unroll) + outer
            for line in range(0, pace, LINE_BYTES // 4):
                k.add(Prefetch(self.panel.buffer[self.panel.offset + iteration * pace + line + _PREFETCH_BYTES // 4]))
            places = range(unroll) if is_unrolled else k.range("word", unroll)
            yield (self._load_words(iteration * unroll + place) for place in places)

    def _load_words(self, number: Dim) -> tuple[Dim, list[Var]]:
        words = (self.format.word(self.column(vector), number) for vector in range(_VECTORS))
        return number * self.format.codes_per_word, [self.k.var("word", word, self.lane) for word in words]

    def of_block(self, name: str, block: Dim) -> list[Var]:
        """A vector of its "scale" or its "zero" for each of the panel's."""
        field = self.format.scale if name == "scale" else self.format.zero
        return [self.k.var(name, field(self.column(vector), block), self.lane) for vector in range(_VECTORS)]

    def _finish(self, top: Dim, rows: Dim, panel: Dim) -> None:
        def element(row: Dim, column: Dim) -> Element:
            index = *dims.unflatten(top + row, self.row_shape), panel * self.tile.width + column
            return self.workload.finish(index, self.totals(row, column))

        fill_plane(self.k, rows, panel_columns(self.k, self.tile, panel, self.columns), element, like=self.columns)


class _IntegerProduct(_Product):
    """Each block of a row is rounded to int8, with a scale of its own."""

    bytes_per_input = 1

    def __init__(self, k: CpuBuilder, workload: Workload) -> None:
        self.tile_rows = 6 if k.cpu.registers > 16 else 4
        super().__init__(k, workload)
        k.kernel.products.add(Products.BYTES)
        blocks = self.format.blocks
        self.byte_type = _byte_type(self.format, k.cpu) or ""
        native = k.cpu.native_dot(self.byte_type)
        self.sums_in_int16 = native is not None and (native.form, native.lanes) == (Form.SUMS_TO_INT16, self.lane.width)
        # A signed instruction takes 8-bit codes less 128.
        self.shift = 128 if (self.byte_type, self.format.bits) == ("int8", 8) else 0
        self.inputs = matrix_at(k.scratch("inputs", "int8", self.height * self.padded_depth)[0], self.padded_depth)
        self.scales = matrix_at(k.scratch("scales", "float32", self.height * blocks)[0], blocks)
        # A block's sum, which takes out the zero point. If all blocks have the same one, it is multiplied in already.
        self.has_one_zero = isinstance(self.format.zero_point, int)
        dtype = "int32" if self.has_one_zero else "float32"
        self.sums = matrix_at(k.scratch("sums", dtype, self.height * blocks)[0], blocks)

    def stage(self, top: Dim, rows: Dim) -> None:
        k, size = self.k, self.format.block
        floats = k.scratch("row", "float32", self.padded_depth)
        inverses = k.scratch("inverses", "float32", self.format.blocks)
        factor = self.shift - self.format.zero_point if isinstance(self.format.zero_point, int) else 1

        def magnitude(block: Dim, at: Dim) -> Expr:
            """As bits, which order as the magnitudes do, with NaN last."""
            return scalar.bitcast(abs(floats[block * size + at]), "int32")

        def rounded(block: Dim, at: Dim) -> Expr:
            return scalar.apply(Opcode.ROUND_TO_INT32, floats[block * size + at] * inverses[block])

        for row in k.range("row", rows):
            self.copy_rows(floats[0], top + row, 1)
            # Separate passes, so that the blocks' long chains of latency overlap.
            for block in k.range("block", self.format.blocks):
                bits = reduce_along(k, Opcode.MAXIMUM, "int32", size, partial(magnitude, block))
                k.assign(self.scales(row, block), scalar.bitcast(bits, "float32"))
            for block, lane in k.vectors(self.format.blocks, self.lane.width):
                peak = k.var("peak", self.scales(row, block), lane)
                k.assign(inverses[block], 127 / scalar.apply(Opcode.FAST_MAXIMUM, peak, 1e-36))
                k.assign(self.scales(row, block), peak / 127)
            for block in k.range("block", self.format.blocks):
                keep = partial(matrix_at(self.inputs(row, 0), size), block)
                k.assign(
                    self.sums(row, block),
                    reduce_along(k, Opcode.ADD, "int32", size, partial(rounded, block), keep=keep) * factor,
                )

    def add_block(self, totals: Totals, top: Dim, block: Dim) -> None:
        k, lane, rows = self.k, self.lane, len(totals) // _VECTORS
        start = (lambda row: self.sums(top + row, block)) if self.has_one_zero else lambda row: Const("int32", 0)
        dots = {(row, vector): k.var("dot", start(row), lane) for row, vector in totals}
        # LLVM would turn unrolled additions into trees, which spill.
        for iteration in self.iterations(block, is_unrolled=not self.sums_in_int16 or rows == 1):
            # Without VNNI, summing in int16 saves an instruction a step. Sixteen products of 15 and 127 fit.
            sums, dot = (self.zeros("halves", "int32", rows), HalfDot) if self.sums_in_int16 else (dots, Dot)
            for position, words in iteration:
                for offset in range(0, self.format.codes_per_word, 4):
                    codes = [k.var("codes", self._codes(word, offset), lane) for word in words]
                    for row in range(rows):
                        inputs = k.var("inputs", self.inputs(top + row, position + offset).viewed("int32"), lane)
                        for vector, own in enumerate(codes):
                            k.assign(sums[row, vector], dot("int32", self.byte_type, own, inputs, sums[row, vector]))
            for cell, halves in sums.items() if self.sums_in_int16 else ():
                k.assign(dots[cell], Dot("int32", "int16", halves, Const("int32", _TWO_ONES), dots[cell]))
        scales, zeros = self.of_block("scale", block), [] if self.has_one_zero else self.of_block("zero", block)
        for (row, vector), total in totals.items():
            subtotal = scalar.cast(dots[row, vector], "float32")
            if zeros:
                subtotal = scalar.apply(Opcode.FMA, self.shift - zeros[vector], self.sums(top + row, block), subtotal)
            k.assign(total, scalar.apply(Opcode.FMA, subtotal, scales[vector] * self.scales(top + row, block), total))

    def _codes(self, word: Expr, offset: int) -> Expr:
        """Four of a word's, one to a byte."""
        if self.format.bits == 4:
            return (word >> 4 if offset else word) & _LOW_NIBBLES
        return word ^ _SIGN_BITS if self.shift else word


class _FloatProduct(_Product):
    """Many rows share a copy of the panel as floats, which the ordinary microkernel multiplies."""

    bytes_per_input = 4

    def __init__(self, k: CpuBuilder, workload: Workload) -> None:
        self.tile_rows = 4 if k.cpu.registers > 16 else 2
        super().__init__(k, workload)
        self.tall_tile = self.tile._replace(rows=3 * self.tile_rows)
        self.inputs = matrix_at(k.scratch("inputs", "float32", self.height * self.padded_depth)[0], self.padded_depth)

    def stage(self, top: Dim, rows: Dim) -> None:
        self.copy_rows(self.inputs(0, 0), top, rows)

    def multiply(self, rows: Dim) -> None:
        with self.k.if_positive(_ROWS_WORTH_EXPANDING - rows):
            super().multiply(rows)
        with self.k.if_positive(rows - _ROWS_WORTH_EXPANDING + 1):
            self._multiply_expanded(rows)

    def _multiply_expanded(self, rows: Dim) -> None:
        k, width, height = self.k, self.tile.width, self.tall_tile.rows
        expanded = matrix_at(k.scratch("expanded", "float32", self.padded_depth * width)[0], width)
        for block in k.range("block", self.format.blocks):
            scales = self.of_block("scale", block)
            for step, _, weights in self._centred_codes(block):
                for vector, weight in enumerate(weights):
                    k.assign(expanded(step, vector * self.lane.width + self.lane), weight * scales[vector])
        for tile in k.range("tile", dims.ceildiv(rows, height)):
            top = k.let("top", dims.clamp(rows - height, 0, tile * height))  # the last overlaps the one before
            registers = Microkernel(k, self.tall_tile, "float32")
            registers.accumulate(self.padded_depth, matrix_at(self.inputs(top, 0), self.padded_depth), expanded)
            registers.store(matrix_at(self.totals(top, 0), width))

    def add_block(self, totals: Totals, top: Dim, block: Dim) -> None:
        k, rows = self.k, len(totals) // _VECTORS
        # A few rows have too few subtotals to hide the latency of an addition.
        parts = [self.zeros("subtotal", "float32", rows) for _ in range(self.tile_rows // rows)]
        for step, place, weights in self._centred_codes(block):
            subtotals = parts[place % len(parts)]
            for row in range(rows):
                element = k.var("input", self.inputs(top + row, step), self.lane)
                for vector, weight in enumerate(weights):
                    k.assign(subtotals[row, vector], scalar.apply(Opcode.FMA, element, weight, subtotals[row, vector]))
        scales = self.of_block("scale", block)
        for cell, total in totals.items():
            subtotal = combined(Opcode.ADD, [part[cell] for part in parts])
            k.assign(total, scalar.apply(Opcode.FMA, subtotal, scales[cell[1]], total))

    def _centred_codes(self, block: Dim) -> Iterator[tuple[Dim, int, list[Var]]]:
        """Loops over a block's steps. Yields each, its place in its word, and its codes less their zero points.

        A code becomes a float with no shift or conversion: it is masked into the mantissa of a power of two that is so
        large that the code's lowest bit counts 1.
        """
        k, zeros, mask = self.k, self.of_block("zero", block), 2**self.format.bits - 1
        for position, words in itertools.chain.from_iterable(self.iterations(block)):
            upper_halves = [k.var("upper", word >> 16, self.lane) for word in words]
            for place in range(self.format.codes_per_word):
                is_upper, shift = divmod(place % 4 * 8 + place // 4 * 4, 16)
                power, weights = 2.0 ** (23 - shift), []
                for word, zero in zip(upper_halves if is_upper else words, zeros, strict=True):
                    biased = scalar.bitcast(word & mask << shift | (127 + 23 - shift) << 23, "float32")
                    centred = biased - power - zero if self.format.zero_point == "float32" else biased - (zero + power)
                    weights.append(k.var("weight", centred, self.lane))
                yield position + place, place, weights


def _has_block_weights(node: Node, cpu: Cpu) -> bool:
    return block_weights_of(node) is not None or isinstance(ops.format_of(node.inputs[1]), BlockPanels)


def _weight_format(node: Node, cpu: Cpu) -> WeightFormat:
    weight_format = block_format(node, _VECTORS * cpu.lanes("float32"))
    assert weight_format is not None
    return weight_format


TEMPLATE = Template("blocks", block_matmul, (ops.MATMUL,), supports=_has_block_weights, weight_format=_weight_format)
