"""TIR statements and expressions as LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import zip_longest

from llvmlite import ir

from relaxvm.codegen.cpu.builder import INTERLEAVE, is_long_latency
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.llvm import arithmetic, dots
from relaxvm.codegen.cpu.llvm.indices import Indices
from relaxvm.codegen.cpu.llvm.memory import Memory
from relaxvm.codegen.cpu.llvm.tiles import EmulatedTiles, Tiles
from relaxvm.codegen.cpu.llvm.values import (
    I32,
    I64,
    POINTER,
    VOID,
    LLVMValue,
    constant,
    int64,
    register_type,
    widened,
    width_of,
)
from relaxvm.codegen.tir import long_sums
from relaxvm.codegen.tir.nodes import (
    Assign,
    Dot,
    DoWhile,
    For,
    HalfDot,
    Horizontal,
    If,
    Lane,
    Let,
    Load,
    Permute,
    Prefetch,
    Shuffle,
    Statement,
    TileStatement,
    Var,
)
from relaxvm.ir import scalar
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Const, Expr, Follow, Guard, IndexValue, Lookup, Op, Reduce

CURSOR_BEGIN, CURSOR_END, CURSOR_THREAD, CURSOR_CLAIM = range(4)
_CHOICES = (Opcode.SELECT, Opcode.MAXIMUM, Opcode.MINIMUM, Opcode.FAST_MAXIMUM)


def _tails(*parts: Expr) -> list[Lane]:
    """The lanes that are only partly active, and so need a mask."""
    lanes = {lane for part in parts for lane in part.symbols if isinstance(lane, Lane) and lane.active != lane.width}
    return sorted(lanes, key=lambda lane: lane.order)


def _is_long_latency_definition(statement: Assign) -> bool:
    place, value = statement.destination, statement.value
    return isinstance(place, Var) and not place.is_mutable and is_long_latency(value) and not _tails(place, value)


class Emitter:
    def __init__(self, indices: Indices, cpu: Cpu, cursor: LLVMValue, status: LLVMValue) -> None:
        self.indices, self.builder, self.memory = indices, indices.builder, Memory(indices, cpu)
        self.cpu, self.cursor, self.status = cpu, cursor, status
        self.tiles = (EmulatedTiles if cpu.emulates_extensions else Tiles)(indices, cpu)
        self.slots: dict[Var, LLVMValue] = {}  # of the variables that are assigned again
        self.constants: dict[Var, LLVMValue] = {}  # the values of the others
        self.choices: set[Expr] = set()  # the variables that hold the result of one of `_CHOICES`
        self.values: dict[Expr, LLVMValue] = {}  # within one statement, nothing is assigned
        self.mask: LLVMValue | None = None  # the lanes that may touch memory; None for all

    def block(self, statements: Sequence[Statement]) -> None:
        interleaved = 0
        for number, statement in enumerate(statements):
            if number >= interleaved:
                self.values, self.mask = {}, None
                interleaved = number + self._interleave(statements[number : number + INTERLEAVE])
            match statement:
                case Assign(destination, value):
                    self._assign(destination, value)
                case Let(symbol, value):
                    self.indices.bind(
                        symbol, self.expr(value) if isinstance(value, Expr) else self.indices.value(value)
                    )
                case For(parallel=True):
                    self._parallel(statement)
                case For():
                    self._loop(statement, self.indices.value(statement.start), self.indices.value(statement.stop))
                case If(condition, body):
                    holds = self.expr(condition)
                    with self.indices.scope(), self.builder.when(holds):
                        self.block(body)
                case DoWhile():
                    self._do_while(statement)
                case Prefetch(location):
                    address = self.indices.address(location, location.offset)
                    self.builder.intrinsic("prefetch", address, I32(0), I32(2), I32(1), result=VOID)
                case _ if isinstance(statement, TileStatement):
                    self.tiles.emit(statement)

    def _interleave(self, statements: Sequence[Statement]) -> int:
        """Emits the leading long-latency definitions an instruction of each at a time, and returns their number."""
        group: dict[Expr, Expr] = {}
        for statement in statements:
            if not isinstance(statement, Assign) or not _is_long_latency_definition(statement):
                break
            if not group.keys().isdisjoint(scalar.walk(statement.value)):
                break
            group[statement.destination] = statement.value
        for _ in zip_longest(*map(self._steps, group.values())):
            pass  # advancing the generators in turn is what interleaves them
        return len(group)

    def _steps(self, expr: Expr) -> Iterator[None]:
        """Emits an expression, pausing after each operation."""
        if isinstance(expr, Op) and expr not in self.values:
            for arg in expr.args:
                yield from self._steps(arg)
            if simpler := arithmetic.expand(expr, self.cpu):
                yield from self._steps(simpler)
            self.values[expr] = self.expr(simpler or expr)
            yield

    def _loop(self, loop: For, start: LLVMValue, stop: LLVMValue) -> None:
        with self.indices.scope(), self.builder.loop(start, stop) as counter:
            self.indices.bind(loop.symbol, counter)
            self.block(loop.body)

    def _do_while(self, loop: DoWhile) -> None:
        def iteration() -> LLVMValue:
            self.block(loop.body)
            self.values, self.mask = {}, None
            return self.expr(loop.condition)

        with self.indices.scope():
            self.builder.do_while(iteration)

    def _parallel(self, loop: For) -> None:
        builder = self.builder
        again, after = builder.append_basic_block("claimed"), builder.append_basic_block("finished")
        builder.branch(again)
        builder.position_at_end(again)
        self._loop(loop, builder.read(self.cursor, CURSOR_BEGIN, I64), builder.read(self.cursor, CURSOR_END, I64))
        claim = builder.read(self.cursor, CURSOR_CLAIM, ir.FunctionType(I32, [POINTER]).as_pointer())
        builder.cbranch(builder.icmp_signed("!=", builder.call(claim, [self.cursor]), I32(0)), again, after)
        builder.position_at_end(after)

    def _assign(self, destination: Var | Load, value: Expr) -> None:
        tails = _tails(destination, value)
        for lane in tails:
            self.mask = self._within_mask(self.indices.leading_lanes(lane))
        result = self.expr(value)
        is_choice = value in self.choices or (isinstance(value, Op) and value.opcode in _CHOICES)
        if isinstance(destination, Load):
            if is_choice:
                result = self.memory.to_store_whole(result, destination.dtype)
            active = tails[0].active if len(tails) == 1 and not self.cpu.has_fast_masked_stores else None
            self.memory.store(destination, result, self.mask, active)
            return
        if is_choice:
            self.choices.add(destination)
        result = self.builder.splat(result, destination.width)
        if not destination.is_mutable:
            self.constants[destination] = result
            return
        if destination not in self.slots:
            self.slots[destination] = self.builder.stack_slot(result.type)
        elif self.mask is not None:
            result = self.builder.select(self.mask, result, self.expr(destination))
        self.builder.set_variable(self.slots[destination], result)

    def expr(self, expr: Expr) -> LLVMValue:
        if expr not in self.values:
            self.values[expr] = self._emit(expr)
        return self.values[expr]

    def _emit(self, expr: Expr) -> LLVMValue:
        builder = self.builder
        match expr:
            case Var(is_mutable=False):
                return self.constants[expr]
            case Var():
                return builder.get_variable(self.slots[expr], widened(register_type(expr.dtype), expr.width))
            case Op():
                operands = [self.expr(arg) for arg in expr.args]  # first, to keep the recursion shallow
                simpler = arithmetic.expand(expr, self.cpu)
                return self.expr(simpler) if simpler else arithmetic.emit_op(builder, self.cpu, expr, operands)
            case Dot():
                operands = builder.match_widths(*map(self.expr, expr.children()))
                multiply = dots.half_dot if isinstance(expr, HalfDot) else dots.dot
                return multiply(builder, self.cpu, expr.operand_type, *operands)
            case Load():
                return self.memory.load(expr, self.mask)
            case Const():
                return constant(expr.dtype, expr.value)
            case IndexValue():
                return self.indices.value(expr.dim)
            case Permute():
                return arithmetic.permute(builder, self.cpu, self.expr(expr.vector), self.expr(expr.picks))
            case Shuffle():
                return builder.permute(self.expr(expr.first), self.expr(expr.second), expr.picks)
            case Horizontal(dtype="bool", combiner=Opcode.OR):
                return builder.any_lane(self.expr(expr.vector))
            case Horizontal():
                vector = self.expr(expr.vector)
                while (width := width_of(vector) or 1) > 1:
                    halves = (builder.permute(vector, vector, range(at, at + width // 2)) for at in (0, width // 2))
                    vector = self._combine(expr.combiner, expr.dtype, *halves)
                return builder.extract_element(vector, I32(0))
            case Reduce():
                return self._reduce(long_sums.split(expr) or expr)
            case Guard():
                inside = reduce(
                    lambda a, b: builder.and_(*builder.match_widths(a, b)),
                    map(self.indices.is_not_negative, expr.margins),
                )
                return self._choose(expr, inside, lambda: self.expr(expr.inside), lambda: self.expr(expr.outside))
            case Lookup():
                return self._lookup(expr)
            case Follow():
                return self._follow(expr)
        raise AssertionError(f"cannot emit {type(expr).__name__}")

    def _combine(self, combiner: Opcode, dtype: str, *operands: LLVMValue) -> LLVMValue:
        stand_ins = [Expr(dtype) for _ in operands]
        self.values.update(zip(stand_ins, operands, strict=True))
        return self.expr(scalar.apply(combiner, *stand_ins))

    @contextmanager
    def _scope(self) -> Iterator[None]:
        saved = dict(self.values), self.mask
        with self.indices.scope():
            yield
        self.values, self.mask = saved

    def _within_mask(self, condition: LLVMValue) -> LLVMValue:
        return condition if self.mask is None else self.builder.and_(*self.builder.match_widths(self.mask, condition))

    def _reduce(self, expr: Reduce) -> LLVMValue:
        builder = self.builder
        start = builder.splat(self.expr(scalar.identity(expr.combiner, expr.dtype)), self.indices.width(expr.symbols))
        slot = builder.stack_slot(start.type)
        builder.store(start, slot)
        with self._scope(), builder.loop(self.indices.value(expr.start), self.indices.value(expr.extent)) as counter:
            self.indices.bind(expr.symbol, counter)
            term = self.expr(expr.body)
            builder.store(self._combine(expr.combiner, expr.dtype, builder.load(slot, typ=start.type), term), slot)
        return builder.load(slot, typ=start.type)

    def _follow(self, expr: Follow) -> LLVMValue:
        builder = self.builder
        start = builder.splat(self.expr(expr.start), self.indices.width(expr.symbols))
        slot = builder.stack_slot(start.type)
        builder.store(start, slot)

        def step() -> LLVMValue:
            self.indices.bind(expr.symbol, current := builder.load(slot, typ=start.type))
            following = self.expr(expr.following)
            moves = self.indices.compare(">", following, current)
            moves = self._within_mask(moves) if width_of(moves) else moves
            builder.store(builder.select(moves, following, current), slot)
            return builder.any_lane(moves)

        with self._scope():
            builder.do_while(step)
        return builder.load(slot, typ=start.type)

    def _choose(self, expr: Expr, condition: LLVMValue, *sides: Callable[[], LLVMValue]) -> LLVMValue:
        """Evaluates each of two sides only if, and only for the lanes in which, it is chosen."""
        builder, width = self.builder, self.indices.width(expr.symbols)
        type = widened(register_type(expr.dtype), width)
        slot = builder.stack_slot(type)
        builder.store(ir.Constant(type, None), slot)
        for chosen, side in zip((condition, builder.not_(condition)), sides, strict=True):
            with self._scope():
                if width_of(chosen):
                    chosen = self.mask = self._within_mask(chosen)
                with builder.when(builder.any_lane(chosen)):
                    value = builder.splat(side(), width)
                    builder.store(builder.select(chosen, value, builder.load(slot, typ=type)), slot)
        return builder.load(slot, typ=type)

    def _lookup(self, expr: Lookup) -> LLVMValue:
        builder, size = self.builder, self.indices.value(expr.extent)
        given, extent, zero = builder.match_widths(self.expr(expr.position), size, int64(0))
        position = builder.select(builder.icmp_signed("<", given, zero), builder.add(given, extent), given)

        outside = builder.icmp_unsigned(">=", position, extent)
        outside = self._within_mask(outside) if width_of(outside) else outside

        def read() -> LLVMValue:
            self.indices.bind(expr.symbol, position)
            return self.expr(expr.body)

        def fail() -> LLVMValue:
            culprit = given
            if width_of(given):
                candidates = builder.select(*builder.match_widths(outside, given, int64(-(2**63))))
                culprit = builder.intrinsic("vector.reduce.smax", candidates, result=I64)
            status = builder.bitcast(self.status, I64.as_pointer())
            exchange = builder.cmpxchg(status, int64(0), int64(expr.site + 1), "monotonic", "monotonic")
            with builder.when(builder.extract_value(exchange, 1)):  # the first thread to fail tells why
                for slot, detail in ((1, culprit), (2, size)):
                    builder.store(detail, builder.offset(self.status, int64(slot), I64))
            return constant(expr.dtype, 0)

        # One bad lane fails the call, so the others need no mask, which would cost a gather a branch for each.
        return self._choose(expr, builder.any_lane(outside), fail, read)
