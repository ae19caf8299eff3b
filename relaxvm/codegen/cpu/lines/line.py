"""A kernel's lines, and what its algorithm may do with one, whichever way it is vectorized."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from relaxvm import dtypes
from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.kernels.loop_nest import Axes, load_strides
from relaxvm.codegen.kernels.workload import Element, Workload
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import Buffer, Load, Var
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.axes import permuted
from relaxvm.ir.dims import Dim, Shape, Symbol
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.reduction import reduced_index
from relaxvm.ir.scalar import Expr

Term = Callable[[Shape], Expr]  # of a position along a line

_SMALL_TERM = 16  # expressions; a larger one has work enough to hide the latency of the sum
_GATHER_COST = 2  # for each lane, in loads
_HORIZONTAL_COST = 8  # of combining a vector's lanes, in loads


class Lines:
    """The anchor's operand and epilogue, as functions of which line and of the position along it."""

    def __init__(self, workload: Workload) -> None:
        node = workload.anchor
        assert node is not None
        x, self.is_reduction = workload.operand(node.inputs[0]), node.op is ops.REDUCE
        axes = node.attrs["axes"] if self.is_reduction else (node.attrs.get("axis", len(x.shape) - 1),)
        self.attrs, self.dtype = node.attrs, dtypes.compute_type(x.dtype)
        self._hole = Buffer("result", self.dtype, 1)[Symbol("hole")]  # stands for the anchor's result

        def trace(line: Shape, position: Shape) -> tuple[Expr, ...]:
            index = reduced_index(line, axes, position)
            return x[index], *workload.finish(line if self.is_reduction else index, self._hole)

        kept = reduced_index(x.shape, axes, (1,) * len(axes))
        probe = tuple(Symbol("i", size) if size != 1 else 0 for size in kept)
        self._along = Axes(permuted(x.shape, axes), partial(trace, probe), may_split=self.is_reduction)
        self._across = Axes(kept, lambda line: trace(line, self._along.index))
        self.extents, self.shape = self._along.shape or (1,), self._across.shape or (1,)
        self.length = dims.product(self.extents)
        self.is_running = node.op is ops.CUMSUM
        self.needs_copy = not self.is_reduction and not (self.is_running and self._streams_across())

    def read(self, line: Shape, position: Shape) -> Expr:
        return scalar.substitute(self._across.traced[0], self._values(line, position))

    def finish(self, line: Shape, position: Shape, result: Expr) -> Element:
        values = self._values(line, position) | dict.fromkeys(self._hole.symbols, 0)
        destination, value = scalar.substitute(self._across.traced[1:], values, {self._hole: result})
        assert isinstance(destination, Load)
        return Element(destination, value)

    def _values(self, line: Shape, position: Shape) -> dict[Symbol, Dim]:
        return self._across.values(line[: len(self._across.shape)]) | self._along.values(
            position[: len(self._along.shape)]
        )

    def _load_costs(self, cpu: Cpu) -> tuple[int, int]:
        """How many loads it takes to fill a vector along a line, and across lines."""
        line, position = self._probes()
        sample, lanes = self.read(line, position), cpu.lanes(self.dtype)

        def cost(stride: Dim | None) -> int:
            is_shuffled = isinstance(stride, int) and abs(stride) <= cpu.longest_shuffled_stride(lanes)
            return abs(dims.estimate(stride or 1)) if is_shuffled else _GATHER_COST * lanes

        along, across = (sum(map(cost, load_strides(sample, index[-1]) - {0})) or 1 for index in (position, line))
        return along, across

    def is_contiguous(self) -> bool:
        """Whether a line's elements are adjacent in the operand, or the positions that they are looked up at are."""
        line, position = self._probes()
        return load_strides(self.read(line, position), position[-1]) - {0, None} == {1}

    def unknown_strides(self) -> Shape:
        """Along a line, if the loads are not adjacent across lines either."""
        line, position = self._probes()
        along, across = (load_strides(self.read(line, position), index[-1]) for index in (position, line))
        return () if 1 in across else tuple(sorted((item for item in along if isinstance(item, Symbol)), key=str))

    def _streams_across(self) -> bool:
        """Whether neighbouring lines are adjacent in the operand and in the result."""
        line, position = self._probes()
        roots = self.read(line, position), *self.finish(line, position, scalar.Const(self.dtype, 0))
        return all(load_strides(root, line[-1]) <= {0, 1} for root in roots)

    def suits_columns(self, cpu: Cpu) -> bool:
        lanes, (along, across) = cpu.lanes(self.dtype), self._load_costs(cpu)
        length, count = (max(dims.estimate(size, 256), 1) for size in (self.extents[-1], self.shape[-1]))
        return length * across * -(-count // lanes) / count < -(-length // lanes) * along + _HORIZONTAL_COST

    def is_gathered_across(self, cpu: Cpu) -> bool:
        """Whether vectors across lines take gathers, and no fewer than along them."""
        along, across = self._load_costs(cpu)
        return across >= max(along, _GATHER_COST * cpu.lanes(self.dtype))

    def _probes(self) -> tuple[tuple[Symbol, ...], ...]:
        return tuple(tuple(Symbol("i", size) for size in shape) for shape in (self.shape, self.extents))


class Line(ABC):
    """What the templates are written in. An expression has a value for each line, whether there is one or a block."""

    def __init__(self, k: CpuBuilder, lines: Lines, index: Shape) -> None:
        self.k, self.lines, self.index = k, lines, index
        self.attrs, self.dtype, self.length = lines.attrs, lines.dtype, lines.length
        self.lanes = k.cpu.lanes(self.dtype)

    def read(self, position: Shape) -> Expr:
        return self.lines.read(self.index, position)

    def is_long_sum(self, combiner: Opcode) -> bool:
        return long_sums.may_be_long(combiner, self.dtype, self.length)

    @abstractmethod
    def copy(self, position: Shape) -> Load:
        """In a scratch copy of the line, which keeps whatever was fused in from being recomputed."""

    @abstractmethod
    def load(self) -> None:
        """Fills the copy."""

    @abstractmethod
    def var(self, name: str, value: Expr) -> Var | Load: ...

    @abstractmethod
    def assign(self, *pairs: tuple[Var | Load, Expr]) -> None:
        """Evaluates all the values, and then stores them."""

    @abstractmethod
    def reduce(self, combiner: Opcode, term: Term, keep: bool = False) -> Expr:
        """With `keep`, the terms are also stored in the copy."""

    def load_and_reduce(self, combiner: Opcode) -> Expr:
        self.load()
        return self.reduce(combiner, self.copy)

    @contextmanager
    def in_order(self) -> Iterator[tuple[Term, Callable[[Shape, Expr], Element]]]:
        """Yields what reads each element and where its result goes, for a pass that takes them one after another."""
        self.load()
        yield self.copy, lambda position, value: Element(self.copy(position), value)
        self.write(lambda x: x)

    @abstractmethod
    def write(self, value: Callable[[Expr], Expr]) -> None:
        """Applies the epilogue to a function of each element of the copy."""

    @abstractmethod
    def write_total(self, value: Expr) -> None:
        """Applies the epilogue to a reduction's result."""


def cycles(lines: Lines) -> Dim:
    size = dims.product(lines.shape) * lines.length
    return size // 2 if lines.is_reduction else size


def is_small(term: Expr) -> bool:
    return len([*scalar.walk(term)]) <= _SMALL_TERM


def combined(combiner: Opcode, terms: Sequence[Expr]) -> Expr:
    """As a tree, whose latency is less than a chain's."""
    while len(terms) > 1:
        terms = [*terms[2:], scalar.apply(combiner, *terms[:2])]
    return terms[0]
