"""The way in from Python, and back out to it for signals and offloaded calls. It holds the GIL only for those."""

from __future__ import annotations

from relaxvm.vm.host import layout, words
from relaxvm.vm.host.layout import Machine, Object, Python, Tensor, Tuple
from relaxvm.vm.host.runtime import calls, embedding, failures, objects
from relaxvm.vm.host.runtime.outputs import release_allocation
from relaxvm.vm.host.runtime.routine import Routine
from relaxvm.vm.host.structs import Field, Struct
from relaxvm.vm.host.words import Variable, Word, call_address, if_, libc, range_, return_

_POLL_NANOSECONDS = 100_000_000
_CLOCK_MONOTONIC_COARSE = 6
_WRITEABLE = 0x400  # NumPy's flag


class _ArrayFields(Struct):
    """PyArrayObject after its header. This much of it is NumPy's ABI."""

    data = Field(Word)
    rank = Field(Word)  # an int
    shape = Field(Word)
    strides = Field(Word)
    base = Field(Word)
    dtype = Field(Word)


class _Request(Struct):
    function = Field(Word)
    inputs = Field(Word)
    out = Field(Word)  # a list with an array or None for each output


def _fields(python: Python, array: Word) -> _ArrayFields:
    return _ArrayFields(array + python.object_size)


def _release_gil(machine: Machine) -> None:
    machine.thread_state = call_address(machine.python.PyEval_SaveThread)


@Routine
def _acquire_gil(machine: Machine) -> None:
    with if_(state := machine.thread_state):
        machine.thread_state = 0
        call_address(machine.python.PyEval_RestoreThread, state)


@Routine
def _from_python(machine: Machine, value: Word) -> Word:
    """None, a list or a dense array, whose memory is borrowed."""
    python = machine.python
    with if_(value == python.none):
        return_(0)
    with if_((value + python.object_size)[-1] == python.list_type):  # the type ends every object's header
        count = call_address(python.PyList_Size, value)
        items = objects.new_tuple(machine, count)
        for index in range_(count):
            objects.push(machine, items, _from_python(machine, call_address(python.PyList_GetItem, value, index)))
        return_(items)
    array = _fields(python, value)
    type = call_address(python.PyLong_AsLongLong, call_address(python.PyDict_GetItem, python.type_codes, array.dtype))
    return objects.borrow(machine, array.data, type, words.load(_ArrayFields.rank.address_in(array), 32), array.shape)


@Routine
def _new_array(python: Python, tensor: Tensor, data: Word) -> Word:
    """A view of `data`, or a copy of the tensor if that is null."""
    dtype = python.dtypes[tensor.type >> layout.TYPE_NUMBER_SHIFT]
    call_address(python.Py_IncRef, dtype)
    flags = words.select(data, _WRITEABLE, 0)
    array = call_address(
        python.PyArray_NewFromDescr, python.array_type, dtype, tensor.rank, tensor.shape, 0, data, flags, 0
    )
    with if_((array != 0) & (data == 0)):
        libc("memcpy", _fields(python, array).data, tensor.data, tensor.nbytes)
    return array


def _list_of(python: Python, items: Tuple, convert: Routine[Word], *args: Word) -> Word:
    """Of `convert(*args, item, its index)`. Returns 0 from the routine if Python raises."""
    result = call_address(python.PyList_New, items.count)
    for index in range_(words.select(result, items.count, 0)):
        item = convert(*args, items.items[index], index)
        with if_(item == 0):
            call_address(python.Py_DecRef, result)
            return_(0)
        call_address(python.PyList_SetItem, result, index, item)
    return result


def _none(python: Python) -> Word:
    call_address(python.Py_IncRef, python.none)
    return python.none


@Routine
def _copied(python: Python, item: Object, index: Word) -> Word:
    with if_(item == 0):
        return_(_none(python))
    with if_(item.kind == layout.TENSOR):
        return_(_new_array(python, item, 0))
    return _list_of(python, Tuple(item), _copied, python)


@Routine
def _viewed(python: Python, tensor: Tensor, index: Word) -> Word:
    return _new_array(python, tensor, tensor.data)


def _capsule_slot() -> Word:
    """Holds PyCapsule_GetPointer, since a destructor is given nothing but its capsule."""
    return words.static_word("capsule_getter")


@Routine
def _free_capsule(capsule: Word) -> None:
    release_allocation(call_address(_capsule_slot()[0], capsule, 0))


@Routine
def _delivered(machine: Machine, item: Object, number: Word) -> Word:
    python, output, tensor = machine.python, calls.output(machine, number), Tensor(item)
    with if_(output.data == 0):
        return_(_copied(python, item, 0))
    with if_(tensor.data != output.data):
        return_(_copied(python, item, 0))
    array = _viewed(python, tensor, 0)
    with if_((array != 0) & (output.allocation != 0)):
        _capsule_slot()[0] = python.PyCapsule_GetPointer
        capsule = call_address(python.PyCapsule_New, output.allocation, 0, _free_capsule.address)
        with if_(capsule == 0):
            call_address(python.Py_DecRef, array)
            return_(0)
        output.allocation = 0
        call_address(python.PyArray_SetBaseObject, array, capsule)
    return array


@Routine
def _run(machine: Machine, request: _Request, output_count: Word) -> Word:
    python = machine.python
    calls.begin_call(machine, output_count)
    with if_(request.out != python.none):
        arrays = Tuple(_from_python(machine, request.out))
        for number in range_(output_count):
            with if_(array := Tensor(arrays.items[number])):
                output = calls.output(machine, number)
                output.data, output.nbytes = array.data, array.nbytes
    inputs = _from_python(machine, request.inputs)
    _release_gil(machine)
    results = Tuple(call_address(request.function, machine, inputs, machine.outputs))
    for number in range_(output_count):
        with if_(result := Object(results.items[number])), if_(result.kind == layout.TENSOR):
            calls.check_size(machine, result)
    _acquire_gil(machine)
    return _list_of(python, results, _delivered, machine)


@Routine
def call_from_python(machine: Machine, function: Word, output_count: Word, inputs: Word, out: Word) -> Word:
    """Returns the list of outputs; or None, with a message; or null, with Python's exception set."""
    python = machine.python
    outputs = failures.guarded(machine, _run.address, words.on_stack([function, inputs, out]), output_count)
    _acquire_gil(machine)
    _drop_offloaded_results(machine)
    calls.end_call(machine)
    with if_((outputs == 0) & (call_address(python.PyErr_Occurred) == 0)):
        return_(_none(python))
    return outputs


@Routine
def poll(machine: Machine) -> None:
    """Called in each iteration of a loop. Now and then it lets Python handle signals, such as Ctrl-C."""
    with if_(machine.python == 0):
        return_()
    time = calls.read_clock(_CLOCK_MONOTONIC_COARSE)
    with if_(machine.last_poll == 0):
        machine.last_poll = time
    with if_(time - machine.last_poll < _POLL_NANOSECONDS):
        return_()
    _acquire_gil(machine)
    with if_(call_address(machine.python.PyErr_CheckSignals, returns_int=True)):
        failures.abandon_call(machine)
    _release_gil(machine)
    machine.last_poll = calls.read_clock(_CLOCK_MONOTONIC_COARSE)


def _drop_offloaded_results(machine: Machine) -> None:
    with if_(results := machine.offloaded_results):
        machine.offloaded_results = 0
        call_address(machine.python.Py_DecRef, results)


@Routine
def _run_offloaded(machine: Machine, number: Word, operands: Tuple) -> Word:
    python = machine.python
    arrays = _list_of(python, operands, _viewed, python)
    args = call_address(python.PyTuple_New, 2)
    boxed = call_address(python.PyLong_FromLongLong, number)
    result = Variable(0)
    with if_((arrays != 0) & (args != 0) & (boxed != 0)):
        call_address(python.PyTuple_SetItem, args, 0, boxed)
        call_address(python.PyTuple_SetItem, args, 1, arrays)
        result.set(call_address(python.PyObject_CallObject, machine.run_offloaded, args))
    call_address(python.Py_DecRef, args)
    return result.get()


@Routine
def call_offloaded(machine: Machine, number: Word, count: Word, args: Word) -> Tuple:
    """Has Python make the call with that number. Returns copies of the tensors that it allocated, if any."""
    with if_(machine.python == 0):
        return_(embedding.call_registered(machine, number, count, args))
    operands = objects.make_tuple(machine, count, args)
    _acquire_gil(machine)
    machine.offloaded_results = _run_offloaded(machine, number, operands)
    with if_(machine.offloaded_results == 0):
        failures.abandon_call(machine)
    results = Tuple(_from_python(machine, machine.offloaded_results))
    for index in range_(results.count):
        borrowed = Tensor(results.items[index])
        copy = objects.new_tensor(machine, 0, borrowed.type, borrowed.rank, borrowed.shape)
        libc("memcpy", copy.data, borrowed.data, borrowed.nbytes)
        results.items[index] = copy
        objects.release(machine, borrowed)
    _drop_offloaded_results(machine)
    _release_gil(machine)
    objects.release(machine, operands)
    return results
