"""The structures that host code, the runtime, Python and C share."""

from __future__ import annotations

from relaxvm import dtypes
from relaxvm.vm.host.structs import Array, Field, Struct
from relaxvm.vm.host.words import Word

# Stored host code of another version is ignored, and the bytecode translated again. Raise it with any change to the
# structures here, to `type_code`, or to a routine's parameters or meaning.
ABI_VERSION = 2

PREFIX = "rvm_"  # of every symbol; kernels have another
MESSAGE_BYTES = 1 << 16
SMALL_CLASSES = 17  # of blocks of up to 1 KB, in steps of 64 bytes
RECENT_OUTPUTS = 8
BINS = 64  # of larger holes, one for each power of two

STORAGE, TENSOR, TUPLE, CLOSURE = range(4)  # the kinds of object

ITEM_SIZE_MASK, IS_SIGNED, TYPE_NUMBER_SHIFT = 0xF, 0x10, 8


def type_code(dtype: str) -> int:
    sign = IS_SIGNED if dtype in dtypes.SIGNED else 0
    return dtypes.STORED.index(dtype) << TYPE_NUMBER_SHIFT | sign | dtypes.ITEM_SIZE[dtype]


def function_symbol(number: int) -> str:
    """`Tuple *function(Machine *, Tuple *arguments, Output *outputs)`. It releases `arguments`.

    In a nested call, `outputs` is null.
    """
    return f"{PREFIX}function_{number}"


class Pool(Struct):
    """Saved kernels depend on the first two fields."""

    launch = Field(Word)
    threads = Field(Word)
    is_staffed = Field(Word, padding=5)  # whether workers were started in this process
    is_busy = Field(Word, padding=7)  # a caller owns the pool
    shares = Array()


class Share(Struct):
    """One thread's part of a job, and its mailbox. Each group of fields has a cache line to itself."""

    next_item = Field(Word)
    end = Field(Word, padding=6)

    state = Field(Word)
    job = Field(Word)
    frame = Field(Word)
    team = Field(Word)  # how many threads the job is offered to
    items_per_claim = Field(Word, padding=3)

    is_asleep = Field(Word)
    worker = Field(Word)  # its pthread_t
    thread = Field(Word)
    pool = Field(Pool, padding=4)

    mutex = Array(8)
    condition = Array(16)


class Cursor(Struct):
    """Saved kernels depend on the first four fields."""

    begin = Field(Word)
    end = Field(Word)
    thread = Field(Word)
    claim = Field(Word)
    pool = Field(Pool)
    exhausted_shares = Field(Word)
    team = Field(Word)
    items_per_claim = Field(Word)


class Block(Struct):
    """A piece of the heap. Its header takes 64 bytes, so that what follows is aligned."""

    size = Field(Word)
    size_before = Field(Word)  # of its neighbour at lower addresses
    references = Field(Word)  # 0 in a hole


class Hole(Block):
    next = Field(Word)
    previous = Field(Word)


class Chunk(Block):
    """Memory from the system. It starts and ends with a block that is never free."""

    next = Field(Word)
    capacity = Field(Word)


class Object(Block):
    """Reference-counted. An optional that has no value is null."""

    kind = Field(Word)


class Storage(Object):
    data = Field(Word)


class Tensor(Object):
    data = Field(Word)
    nbytes = Field(Word)
    type = Field(Word)
    storage = Field(Storage)  # null for an input or a constant
    rank = Field(Word)
    shape = Array()


class Tuple(Object):
    """Also a sequence, and the list that a loop collects values in."""

    count = Field(Word)
    capacity = Field(Word)
    items = Field(Word)  # they follow the header, until they outgrow that room and move to `overflow`
    overflow = Field(Block)


class Closure(Object):
    function = Field(Word)
    bound = Field(Tuple)


class Allocation(Struct):
    """From malloc, for an output, which follows it. The last of its owners, the caller or the machine, frees it."""

    owners = Field(Word)
    capacity = Field(Word)


class Output(Struct):
    """Where an output is written, if not in the heap: in the caller's array, or in memory that the caller will own."""

    data = Field(Word)
    nbytes = Field(Word)
    allocation = Field(Allocation)  # it is released when the call ends, unless the caller has taken it


class Python(Struct):
    """What the runtime uses of Python and NumPy, as addresses. So it links without them."""

    PyCapsule_GetPointer = Field(Word)
    PyCapsule_New = Field(Word)
    PyDict_GetItem = Field(Word)
    PyErr_CheckSignals = Field(Word)
    PyErr_Occurred = Field(Word)
    PyEval_RestoreThread = Field(Word)
    PyEval_SaveThread = Field(Word)
    PyList_GetItem = Field(Word)
    PyList_New = Field(Word)
    PyList_SetItem = Field(Word)
    PyList_Size = Field(Word)
    PyLong_AsLongLong = Field(Word)
    PyLong_FromLongLong = Field(Word)
    PyObject_CallObject = Field(Word)
    PyTuple_New = Field(Word)
    PyTuple_SetItem = Field(Word)
    Py_DecRef = Field(Word)
    Py_IncRef = Field(Word)
    PyArray_NewFromDescr = Field(Word)
    PyArray_SetBaseObject = Field(Word)
    none = Field(Word)
    list_type = Field(Word)
    array_type = Field(Word)
    object_size = Field(Word)  # of a PyObject's header
    type_codes = Field(Word)  # a dict from NumPy's dtypes to `type_code`
    dtypes = Array(len(dtypes.STORED))


class Machine(Struct):
    """The state of one caller. Whoever makes it zeroes it, and sets the fields down to `run_offloaded`."""

    pool = Field(Pool)
    kernels = Field(Word)  # their addresses, in the program's order
    constants = Field(Word)  # likewise
    draws = Field(Word)  # a counter for each stream of random numbers
    memory_limit = Field(Word)
    python = Field(Python)
    run_offloaded = Field(Word)  # a Python function, or a C function if there is no `python`

    texts = Field(Word)  # the host code's strings. A "blame" is the offset of one that names a node.
    outputs = Field(Word)
    output_count = Field(Word)
    recent_outputs = Array(RECENT_OUTPUTS)  # their allocations
    newest_output = Field(Word)
    workspace = Field(Word)
    workspace_size = Field(Word)
    status = Array(3)  # of a kernel's failed bounds check

    thread_state = Field(Word)  # set while the GIL is released
    last_poll = Field(Word)
    offloaded_results = Field(Word)  # a Python list, until its arrays have been copied

    trace = Field(Word)
    trace_length = Field(Word)  # in words
    trace_capacity = Field(Word)

    chunks = Field(Chunk)
    heap_size = Field(Word)
    next_heap_size = Field(Word)
    slab = Field(Word)  # small blocks are cut from here, up to `slab_end`
    slab_end = Field(Word)
    filled_bins = Field(Word)  # a bit for each
    small_holes = Array(SMALL_CLASSES)
    bins = Array(BINS)

    jump_buffer = Array(64)
    message_length = Field(Word)
    message = Array(MESSAGE_BYTES // 8)
