"""The way in from an exported model's C code, and back out to the functions that are registered there."""

from __future__ import annotations

from relaxvm import limits
from relaxvm.vm.host import words
from relaxvm.vm.host.layout import Machine, Tensor, Tuple
from relaxvm.vm.host.runtime import calls, failures, objects, outputs
from relaxvm.vm.host.runtime.routine import Routine
from relaxvm.vm.host.structs import Array, Field, Struct
from relaxvm.vm.host.words import Word, if_, libc, range_


class View(Struct):
    """An input or an output."""

    data = Field(Word)
    allocation = Field(Word)  # of an output, for `release_allocation`
    type = Field(Word)
    rank = Field(Word)
    shape = Array(limits.MAX_RANK)


class Request(Struct):
    function = Field(Word)
    input_count = Field(Word)
    output_count = Field(Word)


@Routine
def _run_from_c(machine: Machine, request: Request, views: Word) -> Word:
    calls.begin_call(machine, request.output_count)
    inputs = objects.new_tuple(machine, request.input_count)
    for number in range_(request.input_count):
        view = View(views + number * View.SIZE)
        objects.push(machine, inputs, objects.borrow(machine, view.data, view.type, view.rank, view.shape))
    results = Tuple(words.call_address(request.function, machine, inputs, machine.outputs))
    for number in range_(results.count):
        output, tensor = calls.output(machine, number), Tensor(results.items[number])
        calls.check_size(machine, tensor)
        with if_(output.data == 0):
            outputs.give_memory(machine, 0, output, tensor.nbytes)
            libc("memcpy", output.data, tensor.data, tensor.nbytes)
    for number in range_(results.count):  # nothing can fail now, so the caller takes over the memory
        output, tensor = calls.output(machine, number), Tensor(results.items[number])
        view = View(views + (request.input_count + number) * View.SIZE)
        view.data, view.allocation, view.type, view.rank = output.data, output.allocation, tensor.type, tensor.rank
        libc("memcpy", view.shape, tensor.shape, tensor.rank * 8)
        output.allocation = 0
    return Word(1)


@Routine
def call_from_c(machine: Machine, request: Request, views: Word) -> Word:
    """`views` has the inputs, and then room for the outputs. Returns 1, or 0 with a message."""
    has_succeeded = failures.guarded(machine, _run_from_c.address, request, views)
    calls.end_call(machine)
    return has_succeeded


@Routine
def call_registered(machine: Machine, number: Word, count: Word, args: Word) -> Tuple:
    """Has the C code make the call with that number. It writes its result's view after the operands', or a message."""
    storage = objects.alloc_storage(machine, 0, (count + 1) * View.SIZE)
    for index in range_(count):
        view, tensor = View(storage.data + index * View.SIZE), Tensor(args[index])
        view.data, view.type, view.rank = tensor.data, tensor.type, tensor.rank
        libc("memcpy", view.shape, tensor.shape, tensor.rank * 8)
    with if_(words.call_address(machine.run_offloaded, machine, number, count, storage.data) == 0):
        failures.abandon_call(machine)
    view = View(storage.data + count * View.SIZE)
    result = objects.new_tensor(machine, 0, view.type, view.rank, view.shape)
    libc("memcpy", result.data, view.data, result.nbytes)
    objects.release(machine, storage)
    results = objects.new_tuple(machine, 1)
    objects.push(machine, results, result)
    return results
