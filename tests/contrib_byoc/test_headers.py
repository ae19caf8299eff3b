"""Every constant, prototype and structure that the bindings spell out, checked by g++ against the makers' headers."""

import ctypes
import subprocess

import pytest

from relaxvm.contrib_byoc.cublas import binding as cublas
from relaxvm.contrib_byoc.cudnn import binding as cudnn
from relaxvm.contrib_byoc.dnnl import binding as dnnl
from tests import requirements
from tests.doubles import cublas as cublas_double
from tests.doubles import cudnn as cudnn_double

# A type's code is how it is passed: 0 for nothing, 'p' for a pointer, 'f' for a float, or an integer's size.
PREAMBLE = """
#include <cstddef>
#include <type_traits>
#include <utility>
template <class T> constexpr int code() {
  if constexpr (std::is_void_v<T>) return 0;
  else if constexpr (std::is_pointer_v<T>) return 'p';
  else return std::is_same_v<T, float> ? 'f' : std::is_floating_point_v<T> ? -1 : sizeof(T);
}
template <class R, class... A> std::integer_sequence<int, code<R>(), code<A>()...> codes(R (*)(A...));
"""
CUDA_HEADERS = "cuda_runtime_api.h", "crt/host_defines.h", "nv/target"


def code(type):
    special = {None: "0", ctypes.c_void_p: "'p'", ctypes.c_char_p: "'p'", ctypes.c_float: "'f'"}
    return special.get(type) or str(ctypes.sizeof(type))


def errors(headers, constants, prototypes, structures):
    requirements.compilers()
    claims = [f"{name} == {value}" for name, value in constants.items()]
    claims += [
        f"std::is_same_v<decltype(codes({name})), std::integer_sequence<int, {', '.join(map(code, types))}>>"
        for name, types in prototypes.items()
    ]
    for name, structure in structures.items():
        claims.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
        claims += [
            f"offsetof({name}, {field}) == {getattr(structure, field).offset}" for field, _ in structure._fields_
        ]
    source = "".join(f"#include <{name}>\n" for name in headers if name not in CUDA_HEADERS) + PREAMBLE
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    folders = [f"-I{folder}" for folder in requirements.include_folders(*headers)]
    command = ["g++", "-std=c++17", "-w", "-fsyntax-only", "-xc++", "-", *folders]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=False).stderr


def test_cudnn():
    constants = {f"CUDNN_{name}": value for name, value in cudnn.VALUES.items()} | cudnn_double.CONSTANTS
    constants |= {f"CUDNN_BACKEND_{name}_DESCRIPTOR": value for name, value in cudnn.KINDS.items()}
    constants |= {f"CUDNN_TYPE_{name}": value for name, (value, _) in cudnn.TYPES.items()}
    constants |= {f"CUDNN_ATTR_{name}": value for name, (value, _) in cudnn.ATTRIBUTES.items()}
    assert not errors(["cudnn.h", *CUDA_HEADERS], constants, cudnn.PROTOTYPES, {})


def test_cublas():
    structures = {"cublasLtMatmulHeuristicResult_t": cublas.HeuristicResult}
    constants = cublas.VALUES | cublas_double.CONSTANTS
    assert not errors(["cublasLt.h", *CUDA_HEADERS], constants, cublas.PROTOTYPES, structures)


def test_onednn():
    requirements.onednn()
    assert not errors(["dnnl.h", "dnnl_debug.h"], dnnl.VALUES, dnnl.PROTOTYPES, {"dnnl_exec_arg_t": dnnl.Argument})


@pytest.mark.parametrize(
    ("constants", "prototypes"),
    [({"CUDNN_DATA_HALF": 1}, {}), ({}, {"cudnnSetStream": (ctypes.c_int, ctypes.c_void_p, ctypes.c_int)})],
)
def test_a_wrong_claim_is_caught(constants, prototypes):
    assert "static assertion failed" in errors(["cudnn.h", *CUDA_HEADERS], constants, prototypes, {})
