"""Writes LLVM's assembly language, with the methods of llvmlite's `IRBuilder`, and its types and constants.

That builder makes a graph of objects and then prints it, which takes twice as long as writing each line at once.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

from llvmlite import ir

LLVMValue: TypeAlias = Any  # a Value, or an ir.Constant
LLVMType: TypeAlias = Any

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()

_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_vector_type = cache(ir.VectorType)


def width_of(value: LLVMValue) -> int | None:
    return getattr(value.type, "count", None)


def widened(type: LLVMType, width: int | None) -> LLVMType:
    return type if width is None else _vector_type(type, width)


class Value:
    """A register or a constant. It prints with its type, as most operands are written."""

    __slots__ = "_text", "reference", "type"

    def __init__(self, type: LLVMType, reference: str) -> None:
        self.type, self.reference, self._text = type, reference, f"{type!s} {reference}"

    def __str__(self) -> str:
        return self._text

    def get_reference(self) -> str:
        return self.reference


class Phi(Value):
    def __init__(self, type: LLVMType, reference: str) -> None:
        super().__init__(type, reference)
        self.incoming: list[str] = []

    def add_incoming(self, value: LLVMValue, block: Block) -> None:
        self.incoming.append(f"[{value.get_reference()}, %{block.name}]")


class Block:
    """Its instructions come before its terminator, even if they are added after it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.phis: list[Phi] = []
        self.instructions: list[str] = []
        self.terminator = ""
        self.variables: dict[Value, tuple[int, LLVMValue]] = {}  # the line that last set each, and its value

    def set_weights(self, weights: Sequence[int]) -> None:
        """Says how often its branch goes each way."""
        self.terminator += ', !prof !{!"branch_weights", ' + ", ".join(f"i32 {weight}" for weight in weights) + "}"

    def __str__(self) -> str:
        phis = [f"{phi.reference} = phi {phi.type} {', '.join(phi.incoming)}" for phi in self.phis]
        return "\n".join([f"{self.name}:", *phis, *self.instructions, self.terminator])


class Function(Value):
    """It returns nothing, and its parameters are pointers."""

    def __init__(self, name: str, params: Sequence[str], *, is_internal: bool, distinct: int = 0) -> None:
        """The first `distinct` parameters never overlap. Inlining would lose that, so it is not inlined."""
        super().__init__(ir.FunctionType(VOID, [POINTER] * len(params)).as_pointer(), _quoted("@", name))
        self.args = [Value(POINTER, _quoted("%", param)) for param in params]
        self.blocks: list[Block] = []
        self.is_internal, self.distinct = is_internal, distinct

    def definition(self) -> str:
        params = (f"ptr {'noalias ' * (at < self.distinct)}{arg.reference}" for at, arg in enumerate(self.args))
        head = f"define {'internal ' * self.is_internal}void {self.reference}({', '.join(params)})"
        return "\n".join([f"{head} {'noinline ' * bool(self.distinct)}nounwind {{", *map(str, self.blocks), "}"])


def _quoted(sigil: str, name: str) -> str:
    escaped = re.sub(rb"[^\w.]", lambda match: b"\\%02x" % ord(match[0]), name.encode())
    return f'{sigil}"{escaped.decode()}"'


class Module:
    def __init__(self, triple: str, data_layout: str) -> None:
        self.header = f'target triple = "{triple}"\ntarget datalayout = "{data_layout}"'
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join([self.header, *(item.definition() for item in self.functions), *self.declarations.values()])


def _binary(opcode: str) -> Callable[..., Value]:
    def method(self: Assembler, a: LLVMValue, b: LLVMValue, flags: Sequence[str] = ()) -> Value:
        assert a.type is b.type or a.type == b.type, f"{opcode} of {a} and {b}"
        return self._define(a.type, f"{opcode} {' '.join(flags)} {a!s}, {b.get_reference()}")

    return method


def _conversion(opcode: str) -> Callable[..., LLVMValue]:
    def method(self: Assembler, value: LLVMValue, type: LLVMType) -> LLVMValue:
        return value if value.type == type else self._define(type, f"{opcode} {value!s} to {type!s}")

    return method


def _comparison(opcode: str, ordering: str, equality: str) -> Callable[..., Value]:
    def method(self: Assembler, relation: str, a: LLVMValue, b: LLVMValue) -> Value:
        predicate = (equality if relation in ("==", "!=") else ordering) + _RELATIONS[relation]
        return self._define(widened(I1, width_of(a)), f"{opcode} {predicate} {a!s}, {b.get_reference()}")

    return method


class Assembler:
    """Appends to one function. Its first block is for stack slots."""

    def __init__(self, module: Module, function: Function) -> None:
        module.functions.append(function)
        self.module, self.function = module, function
        self._numbers = itertools.count()
        self.block = self.append_basic_block("slots")
        self.branch(start := self.append_basic_block("start"))
        self.block = start

    def _define(self, type: LLVMType, instruction: str) -> Value:
        name = f"%.{next(self._numbers)}"
        self.block.instructions.append(f"{name} = {instruction}")
        return Value(type, name)

    add, sub, mul, udiv, sdiv, urem, srem = map(_binary, ("add", "sub", "mul", "udiv", "sdiv", "urem", "srem"))
    and_, or_, xor, shl, lshr, ashr = map(_binary, ("and", "or", "xor", "shl", "lshr", "ashr"))
    fadd, fsub, fmul, fdiv, frem = map(_binary, ("fadd", "fsub", "fmul", "fdiv", "frem"))
    trunc, zext, sext, bitcast = map(_conversion, ("trunc", "zext", "sext", "bitcast"))
    fptrunc, fpext, sitofp, uitofp = map(_conversion, ("fptrunc", "fpext", "sitofp", "uitofp"))
    fptosi, fptoui = map(_conversion, ("fptosi", "fptoui"))
    icmp_signed, icmp_unsigned = _comparison("icmp", "s", ""), _comparison("icmp", "u", "")
    fcmp_ordered = _comparison("fcmp", "o", "o")

    def neg(self, value: LLVMValue) -> Value:
        return self._define(value.type, f"sub {value.type!s} zeroinitializer, {value.get_reference()}")

    def fneg(self, value: LLVMValue) -> Value:
        return self._define(value.type, f"fneg {value!s}")

    def not_(self, value: LLVMValue) -> Value:
        ones = f"splat ({value.type.element!s} -1)" if width_of(value) else "-1"
        return self._define(value.type, f"xor {value!s}, {ones}")

    def select(self, condition: LLVMValue, a: LLVMValue, b: LLVMValue) -> Value:
        return self._define(a.type, f"select {condition!s}, {a!s}, {b!s}")

    def extract_element(self, vector: LLVMValue, lane: LLVMValue) -> Value:
        return self._define(vector.type.element, f"extractelement {vector!s}, {lane!s}")

    def insert_element(self, vector: LLVMValue, value: LLVMValue, lane: LLVMValue) -> Value:
        return self._define(vector.type, f"insertelement {vector!s}, {value!s}, {lane!s}")

    def shuffle_vector(self, a: LLVMValue, b: LLVMValue, picks: LLVMValue) -> Value:
        return self._define(widened(a.type.element, picks.type.count), f"shufflevector {a!s}, {b!s}, {picks!s}")

    def extract_value(self, aggregate: LLVMValue, field: int) -> Value:
        return self._define(aggregate.type.elements[field], f"extractvalue {aggregate!s}, {field}")

    def alloca(self, type: LLVMType) -> Value:
        return self._define(POINTER, f"alloca {type!s}")

    def offset(self, pointer: LLVMValue, index: LLVMValue, element: LLVMType) -> Value:
        type = widened(POINTER, width_of(index) or width_of(pointer))
        return self._define(type, f"getelementptr {element!s}, {pointer!s}, {index!s}")

    def load(self, pointer: LLVMValue, typ: LLVMType, align: int | None = None) -> Value:
        return self._define(typ, f"load {typ!s}, {pointer!s}{_alignment(align)}")

    def store(self, value: LLVMValue, pointer: LLVMValue, align: int | None = None) -> None:
        self.block.instructions.append(f"store {value!s}, {pointer!s}{_alignment(align)}")

    def get_variable(self, slot: Value, type: LLVMType) -> LLVMValue:
        """From a stack slot that only `set_variable` writes."""
        return self.block.variables[slot][1] if slot in self.block.variables else self.load(slot, type)

    def set_variable(self, slot: Value, value: LLVMValue) -> None:
        """An unrolled loop sets each accumulator many times, and only the last store need be parsed and promoted."""
        block = self.block
        if slot in block.variables:
            block.instructions[block.variables[slot][0]] = ""
        block.variables[slot] = len(block.instructions), value
        self.store(value, slot)

    def cmpxchg(self, pointer: LLVMValue, expected: LLVMValue, new: LLVMValue, *orderings: str) -> Value:
        type = ir.LiteralStructType([new.type, I1])
        return self._define(type, f"cmpxchg {pointer!s}, {expected!s}, {new!s} {' '.join(orderings)}")

    def call(self, function: LLVMValue, args: Sequence[LLVMValue]) -> LLVMValue:
        return self._call(function.type.pointee.return_type, function.get_reference(), args)

    def external(self, name: str, result: LLVMType, args: Sequence[LLVMValue]) -> LLVMValue:
        """Calls an intrinsic, or a function of the C library."""
        if name not in self.module.declarations:
            self.module.declarations[name] = f"declare {result} @{name}({', '.join(str(arg.type) for arg in args)})"
        return self._call(result, f"@{name}", args)

    def _call(self, result: LLVMType, callee: str, args: Sequence[LLVMValue]) -> LLVMValue:
        instruction = f"call {result!s} {callee}({', '.join(map(str, args))})"
        if result is not VOID and result != VOID:
            return self._define(result, instruction)
        self.block.instructions.append(instruction)
        return None

    def opaque(self, value: LLVMValue) -> LLVMValue:
        """The same integer, by way of an empty piece of assembly that the optimizer cannot see through."""
        return value if width_of(value) else self._call(value.type, 'asm "", "=r,0"', [value])

    def opaque_vector(self, value: LLVMValue) -> LLVMValue:
        """Likewise, for one of x86's vector registers."""
        return self._call(value.type, 'asm "", "=v,0"', [value])

    def append_basic_block(self, name: str) -> Block:
        self.function.blocks.append(block := Block(f".{name}{next(self._numbers)}"))
        return block

    def position_at_end(self, block: Block) -> None:
        self.block = block

    def phi(self, type: LLVMType) -> Phi:
        self.block.phis.append(phi := Phi(type, f"%.{next(self._numbers)}"))
        return phi

    def branch(self, target: Block) -> None:
        self.block.terminator = f"br label %{target.name}"

    def cbranch(self, condition: LLVMValue, then: Block, otherwise: Block) -> Block:
        self.block.terminator = f"br {condition!s}, label %{then.name}, label %{otherwise.name}"
        return self.block

    def ret_void(self) -> None:
        self.block.terminator = "ret void"


def _alignment(align: int | None) -> str:
    return f", align {align}" if align else ""
