"""What an exported model's C code knows of the model and of the runtime, as C declarations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from relaxvm import dtypes, limits
from relaxvm.errors import printable
from relaxvm.vm.format.program import Program
from relaxvm.vm.host import layout
from relaxvm.vm.host.binding import MAX_THREADS
from relaxvm.vm.host.layout import Machine, Pool, Share
from relaxvm.vm.platform import FEATURES, REQUEST_TILES

# DLDataTypeCode. The types that are stored one to a byte, but have fewer bits, pass as uint8.
_DLPACK_CODES = {
    **dict.fromkeys(dtypes.SIGNED, 0),
    **dict.fromkeys(dtypes.FLOATS, 2),
    **{"bfloat16": 4, "bool": 6, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12},
    **{"float8_e5m2fnuz": 13, "float8_e8m0fnu": 14},
}
_UNSIGNED = 1


def string(text: str) -> str:
    """A C literal. Anything that could end it, or start an escape or a trigraph, is written in octal."""
    data = printable(text).encode()
    return '"' + "".join(chr(byte) if byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in data) + '"'


def _dlpack_type(dtype: str) -> str:
    return f"{{{_DLPACK_CODES.get(dtype, _UNSIGNED)}, {8 * dtypes.ITEM_SIZE[dtype]}, 1}}"


def _array(declaration: str, items: Iterable[object], end: str = "0") -> str:
    """It has one more item, since C has no empty arrays."""
    return "".join([f"{declaration} = {{\n", *(f"  {item},\n" for item in items), f"  {end},\n}};"])


def _state_tables(program: Program) -> list[str]:
    states, sizes = [], list[str]()
    for state in program.step.state:
        outputs = (-1 if output is None else output for output in (state.update, state.first_row))
        fields = state.input, len(state.initial), len(sizes), int(state.axis is not None), *outputs
        states.append(f"{{{', '.join(map(str, fields))}}}")
        sizes += ["{{{}, {}}}".format(*(size if isinstance(size, tuple) else (-1, size))) for size in state.initial]
    return [
        _array("static const State states[]", states, "{0}"),
        _array("static const Size initial_sizes[]", sizes, "{0}"),
        _array("static const int session_inputs[]", program.session_inputs),
    ]


def function_names(program: Program) -> list[str]:
    return list(dict.fromkeys(offload.spec for offload in program.offloads.values()))


def _function_tables(program: Program) -> list[str]:
    names, calls = function_names(program), (call for item in program.functions.values() for call in item.calls())
    sites = (
        f"{{{number}, {names.index(program.offloads[call.callee].spec)}, {string(str((*call.nodes, call.callee)[0]))}}}"
        for number, call in enumerate(calls)
        if call.is_offloaded
    )
    return [
        _array("static const char *const function_names[]", map(string, names), '""'),
        _array("static const CallSite call_sites[]", sites, '{-1, 0, ""}'),
    ]


def declarations(program: Program, name: str, offsets: Sequence[int], size: int, checksum: int) -> str:
    """`offsets` are those of the constants in the weights, which have that size and checksum."""
    inputs = program.function("main").inputs
    main, step = (layout.function_symbol(list(program.functions).index(name)) for name in ("main", program.step.name))
    kernels = [kernel.symbol for kernel in program.kernels.values()]
    fields = ("pool", "kernels", "constants", "draws", "memory_limit", "run_offloaded", "message")
    constants = {
        "TARGET": string(program.platform.description),
        "USES_TILES": int("amx-tile" in program.platform.features),
        "REQUEST_TILES": ", ".join(f"{number}L" for number in REQUEST_TILES),
        "MAIN_FUNCTION": main,
        "STEP_FUNCTION": step,
        "STEP_OUTPUTS": len(program.step.outputs),
        "STATE_COUNT": len(program.step.state),
        "WEIGHTS_SIZE": f"{size}LL",
        "WEIGHTS_CHECKSUM": f"{checksum:#x}u",
        "CONSTANT_COUNT": len(offsets),
        "STREAM_COUNT": len(program.random_streams),
        "FUNCTION_COUNT": len(function_names(program)),
        "MAX_RANK": limits.MAX_RANK,
        "MAX_THREADS": MAX_THREADS,
        "TYPE_NUMBER_SHIFT": layout.TYPE_NUMBER_SHIFT,
        "POOL_SIZE": Pool.SIZE,
        "SHARE_SIZE": Share.SIZE,
        "MACHINE_WORDS": Machine.SIZE // 8,
        **{f"MACHINE_{field.upper()}": getattr(Machine, field).offset // 8 for field in fields},
    }
    types = (f"{{{layout.type_code(dtype)}, {string(dtype)}, {_dlpack_type(dtype)}}}" for dtype in dtypes.STORED)
    features = (f"{{{string(item)}, {', '.join(map(hex, FEATURES[item]))}}}" for item in program.platform.features)
    return "\n\n".join(
        [
            "\n".join(f"#define {key} {value}" for key, value in constants.items()),
            "\n".join(f"void {symbol}(void);" for symbol in dict.fromkeys([main, step, *kernels])),
            _array("static void (*const kernels[])(void)", kernels),
            _array("static const int64_t constant_offsets[]", offsets),
            _array("static const Feature features[]", features, "{0}"),
            _array("static const ElementType element_types[]", types, "{0}"),
            _array("static const int input_types[]", (dtypes.STORED.index(spec.dtype) for spec in inputs)),
            *_state_tables(program),
            *_function_tables(program),
            _array(f"const char *const {name}_input_names[]", (string(spec.name) for spec in inputs)),
            _array(f"const DLDataType {name}_input_types[]", (_dlpack_type(spec.dtype) for spec in inputs), "{0}"),
        ]
    )
