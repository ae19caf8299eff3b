"""Turns a fused graph into bytecode."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from relaxvm.codegen.bytecode.control_flow import CONTROL_FLOW
from relaxvm.codegen.bytecode.memory_plan import Slot, plan_memory
from relaxvm.codegen.bytecode.size_names import SizeNames
from relaxvm.codegen.bytecode.writer import ConstantPool, Writer
from relaxvm.codegen.kernels import debug_info
from relaxvm.codegen.kernels.table import KernelTable
from relaxvm.ir import dims, graph, ops
from relaxvm.ir.builder import CHECK
from relaxvm.ir.dims import Dim, Symbol, Symbolic
from relaxvm.ir.graph import Node, Region, Value
from relaxvm.ir.primitive import Condition
from relaxvm.ir.types import Container, TensorType, Type
from relaxvm.vm.bytecode import (
    Call,
    Function,
    Literal,
    Operand,
    Ret,
    TensorSpec,
)
from relaxvm.vm.labels import Labels


def emit_function(function: graph.Function, kernels: KernelTable, constants: ConstantPool) -> Function:
    body, sizes = function.body, SizeNames(function)
    inputs = tuple(_spec(param.name, param.type, sizes) for param in body.params)
    outputs = tuple(
        _spec(name, value.type, sizes) for name, value in zip(function.result_names, body.results, strict=True)
    )
    emitter = _Emitter(function.name, kernels, constants, set(body.defines))
    kernels.debug_info.layers |= function.layers
    params = [emitter.register() for _ in body.params]
    tensors = {r: param for r, param in zip(params, body.params, strict=True) if isinstance(param.type, TensorType)}
    names = _distinct_names(body.defines)
    shapes = [[param.name, [names.get(size) or sizes.axis(size) for size in param.shape]] for param in tensors.values()]
    emitter.builtin("check_inputs", Literal(shapes), *tensors)
    emitter.bind(body.params, params)
    results = emitter.region(body)
    emitter.code.append(Ret(tuple(results)))
    labelled = function.result_labels
    named = tuple(Labels(at, *labelled[spec.name]) for at, spec in enumerate(outputs) if spec.name in labelled)
    registers, code, storages = emitter.register().number, tuple(emitter.code), tuple(map(sizes.storage, emitter.slots))
    axes = tuple(map(tuple, function.broadcast_axes))
    return Function(function.name, inputs, outputs, registers, code, storages, named, axes, function.state)


def _distinct_names(symbols: Sequence[Symbol]) -> dict[Dim, str]:
    """`check_inputs` requires axes with one name to be equal, so later symbols with the same name are numbered."""
    owners: dict[str, Symbol] = {}
    for symbol in symbols:
        candidates = itertools.chain([symbol.name], (f"{symbol.name}#{number}" for number in itertools.count(2)))
        owners[next(name for name in candidates if name not in owners)] = symbol
    return {symbol: name for name, symbol in owners.items()}


def _spec(name: str, type: Type, sizes: SizeNames) -> TensorSpec:
    if isinstance(type, Container):
        return TensorSpec(name, *type.described())
    assert isinstance(type, TensorType)
    return TensorSpec(name, type.dtype, tuple(map(sizes.axis, type.shape)))


class _Emitter(Writer):
    def __init__(self, name: str, kernels: KernelTable, constants: ConstantPool, input_symbols: set[Symbol]) -> None:
        super().__init__(name, constants)
        self.kernels, self.input_symbols = kernels, input_symbols
        self.slots: list[Slot] = []  # of the intermediates

    def region(self, region: Region, storages: Sequence[Operand] = ()) -> list[Operand]:
        slots = plan_memory(region)
        self.known.update(
            (slots[result], storage)
            for result, storage in zip(region.results, storages, strict=False)
            if result in slots
        )
        for node in region.nodes:
            self.sources = node.sources
            if node.op in ops.KERNELS:
                self._kernel_call(node, slots)
            else:
                self.bind(node.outputs, self._vm_operation(node, [self.value(value) for value in node.inputs]))
        return [self.value(value) for value in region.results]

    def _new_tensor(self, value: Value, slot: Slot) -> Operand:
        if slot not in self.known:
            size = self.dim(slot.size)
            if slot.is_shared:
                self.known[slot] = self.builtin("alloc_storage", size, self.here(), blame=True)
                self.slots.append(slot)
            else:
                self.known[slot] = self.builtin("alloc_storage", size, blame=True)
        return self.builtin("alloc_tensor", self.known[slot], Literal(value.dtype), self.shape(value.shape))

    def _kernel_call(self, node: Node, slots: Mapping[Value, Slot]) -> None:
        """A kernel that works in place gets the tensor that it updates as its output only."""
        inputs, updated = list(node.inputs), ops.updated_input(node)
        output = (
            self._new_tensor(node.output, slots[node.output]) if updated is None else self.value(inputs.pop(updated))
        )
        self.known[node.output] = output
        if node.output.tensor.size == 0:
            return
        members = [member for group in node.regions for member in group.nodes]
        use = self.kernels.use(*node.regions) if node.op is ops.FUSED else self.kernels.use_offload(node)
        args = (*map(self.value, inputs), output, *map(self.dim, [*use.symbols, *use.launch]))
        lookups = [member.sources[0] if member.op.is_lookup and member.sources else None for member in members]
        has_lookups = any(member.op.is_lookup for member in members)
        if held := debug_info.tensors_held(node.output, use.symbols):  # only an imported model's own function has any
            self.kernels.debug_info.tensors[str(len(self.code))] = held
        self.code.append(Call(use.kind, use.name, args, None, node.sources, tuple(lookups) if has_lookups else ()))

    def _vm_operation(self, node: Node, args: list[Operand]) -> Sequence[Operand]:
        op, attrs = node.op, node.attrs
        if op is ops.RESHAPE:
            return [self.builtin("reshape", *args, self.shape(node.output.shape), blame=True)]
        if op is ops.ASSEMBLE:
            return args[:1]
        if op is CHECK:
            self._check(attrs["condition"])
            return []
        if op is ops.NAME_SIZE:
            self.known[node.defines[0]] = self.dim(attrs["size"])
            return []
        if op in (ops.READ_DIMS, ops.READ_COUNT, ops.RESOLVE_SHAPE):
            extra = [self.shape(attrs["old_shape"]), Literal(attrs["zero_copies"])] if attrs else []
            sizes = self.builtin(op.name, *args, *extra, blame=True)
            self.known.update(zip(node.defines, self.items(sizes, len(node.defines)), strict=True))
            return []
        if op is ops.CALL:
            self.code.append(Call("function", attrs["callee"], tuple(args), results := self.register(), node.sources))
            return self.items(results, len(node.outputs))
        if op is ops.INVOKE:
            return self.items(self.builtin("invoke_closure", *args, blame=True), len(node.outputs))
        if op is ops.CLOSURE:
            return [self.builtin("make_closure", Literal(attrs["callee"]), *args)]
        if op is ops.MAKE_TUPLE:
            return [self.builtin("make_tuple", *args)]
        if op is ops.GET_ITEM:
            return [self.builtin("get_item", *args, Literal(attrs["position"]))]
        if op in (ops.ON_HOST, ops.RANDOM, ops.CONTAINER):
            args += map(self._option, attrs["options"])
            if op is ops.RANDOM:
                args.append(self.here())  # names its stream
            return self.items(self.builtin(attrs["name"], *args, blame=True), len(node.outputs))
        return self._foreign_call(node, *args) if op is ops.FOREIGN else CONTROL_FLOW[op](self, node, args)

    def _option(self, option: Any) -> Operand:
        if isinstance(option, tuple):
            return self.shape(option)
        return self.dim(option) if isinstance(option, Symbolic) else Literal(option)

    def _foreign_call(self, node: Node, *args: Operand) -> Sequence[Operand]:
        returned, use = self.register(), self.kernels.use_offload(node)
        self.code.append(Call(use.kind, use.name, args, returned, node.sources))
        results = self.items(returned, len(node.outputs))
        for result, (dtype, shape) in zip(results, node.attrs["results"], strict=True):
            sizes = self.builtin("make_tuple", *(Literal("?") if size is None else self.dim(size) for size in shape))
            self.builtin("check_result", result, Literal(dtype), sizes, blame=True)
        return results

    def _check(self, condition: Condition) -> None:
        """The message ends with the inputs' dimensions that are involved, since those are what the user can change."""
        causes = dims.in_order(dims.symbols_of([condition.left, condition.right]) & self.input_symbols)
        names = [symbol.name.replace("{", "{{").replace("}", "}}") for symbol in causes]
        message = condition.message + "".join(f"; the inputs' dimension '{name}' is {{}}" for name in names)
        details = [
            self.shape(item) if isinstance(item, tuple) else self.dim(item) for item in (*condition.details, *causes)
        ]
        sides = self.dim(condition.left), self.dim(condition.right)
        self.builtin("check", Literal(condition.relation), *sides, Literal(message), *details, blame=True)
