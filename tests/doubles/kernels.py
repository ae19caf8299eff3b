"""Runs generated CUDA C on the CPU. NVRTC compiles it first, and its image is how the driver's double finds it."""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
from ctypes import c_int, c_long, c_void_p
from pathlib import Path
from typing import NamedTuple

from relaxvm.dtypes import ITEM_SIZE
from tests.doubles.memory import IS_SANITIZED

_HERE = Path(__file__).parent
_KERNEL = re.compile(r"__launch_bounds__\((\d+)(?:, 1)?\) (\w+)\(([^)]*)\)")
_INLINE_PTX = re.compile(r'asm\("([\w.]+) [^"]*" : "=\w"\((\w+)\) : (.*)\);')
_VOLATILE_PTX = re.compile(r'asm volatile\("([\w.]+)([^"]*);" :(.*?)(?: : "memory")?\);')
_NATIVE_SOURCES = _HERE / "gpu.c", _HERE / "tensor_cores.c"
_SHARED_ARRAY = re.compile(r"__shared__ __align__\(16\) (\w+) \w+\[(\d+)\]")
_MAX_SHARED_BYTES, _MAX_PARAMETER_BYTES = 48 << 10, 32764
_SANITIZERS = (
    *("-fsanitize=address,undefined,float-cast-overflow", "-fsanitize-sections=shared_memory"),
    "-fno-sanitize-recover=all",
)


class Kernel(NamedTuple):
    entry: int
    max_threads: int
    parameters: list[str]  # their types
    shared_memory: tuple[int, int]


def _build(compiler, output, *arguments, source=None):
    if not output.exists():
        partial = output.with_suffix(f".{os.getpid()}")
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        command = [compiler, "-shared", "-fPIC", "-pipe", "-o", partial, *arguments]
        subprocess.run(command, input=source, text=True, check=True, env=environment)
        partial.replace(output)
    return output


def _as_call(ptx):
    operands = re.findall(r"\((\w+)\)", ptx[3])
    return f"{ptx[2]} = {ptx[1].replace('.', '_')}({', '.join(operands)});"


def _as_statement(ptx):
    """A call with the operands in the order in which the instruction's text names them."""
    values = [value.rstrip(" ,:") for value in re.split(r'"[=+]?\w"', ptx[3])[1:]]
    operands = [values[int(word[1:])] if word[0] == "%" else word for word in re.findall(r"%?\d+", ptx[2])]
    return f"{ptx[1].replace('.', '_')}({', '.join(operands)});"


def _image_at(address):
    if ctypes.string_at(address, 4) != b"\x7fELF":
        return ctypes.string_at(address) + b"\0"
    programs, sections, _, _, *sizes = struct.unpack("<QQI5H", ctypes.string_at(address + 32, 30))
    return ctypes.string_at(address, max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))


def check_limits(source):
    """What the assembler would refuse in kernels that NVRTC has accepted."""
    for kernel in source.split("__global__")[1:]:
        _, name, parameters = _KERNEL.search(kernel).groups()
        shared = sum(ITEM_SIZE[dtype] * int(size) for dtype, size in _SHARED_ARRAY.findall(kernel))
        assert shared <= _MAX_SHARED_BYTES, f"{name} uses too much shared data"
        assert 8 * len(parameters.split(",")) <= _MAX_PARAMETER_BYTES, f"{name} has too many parameters"


class Emulator:
    def __init__(self, folder):
        self.folder, self.is_backwards = folder, False
        options = "-O2", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1", *_NATIVE_SOURCES, "-lm"
        self.native = ctypes.CDLL(_build("gcc", folder / "libcuda.so.1", *options), ctypes.RTLD_GLOBAL)
        self.native.run_grid.argtypes = [c_void_p, c_void_p, c_long, c_int, c_int, c_void_p, c_long]

    def _source_path(self, image):
        return self.folder / f"{hashlib.sha256(image).hexdigest()}.cu"

    def remember(self, image, source):
        self._source_path(_image_at(ctypes.cast(image, c_void_p).value)).write_text(source)

    def remembering(self, compile_source):
        def compile_and_remember(source, target):
            program = compile_source(source, target)
            check_limits(source)
            for image in (program.cubin, program.ptx):
                self.remember(image, source)
            return program

        return compile_and_remember

    def load(self, image_address):
        """Whether the image is PTX, and its kernels by name."""
        image = _image_at(image_address)
        path = self._source_path(image)
        source = _VOLATILE_PTX.sub(_as_statement, _INLINE_PTX.sub(_as_call, path.read_text()))
        signatures = {
            name: (int(threads), [parameter.split()[:-1] for parameter in parameters.split(",")])
            for threads, name, parameters in _KERNEL.findall(source)
        }
        for name, (_, types) in signatures.items():
            arguments = ", ".join(f"({' '.join(type)})words[{number}]" for number, type in enumerate(types))
            source += f'\nextern "C" void launch_{name}(long* words) {{ {name}({arguments}); }}'
        options = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]
        # These shorten the build. The process already has every library that a kernel calls.
        options += ["-fno-exceptions", "-fno-asynchronous-unwind-tables", "-nostdlib", "-fno-stack-protector"]
        options += _SANITIZERS if IS_SANITIZED else []
        built_for = re.search(rb"\.target sm_(\d+)", image)
        options += [
            f"-D__CUDA_ARCH__={int(built_for[1]) if built_for else 90}0",
            "-include",
            _HERE / "cuda_on_cpu.h",
            "-xc++",
            "-",
        ]
        library = ctypes.CDLL(_build("g++", path.with_suffix(f".{IS_SANITIZED:d}.so"), *options, source=source))
        start, stop = (c_void_p * 2).in_dll(library, "shared_memory_bounds")
        return image[:4] != b"\x7fELF", {
            name: Kernel(
                ctypes.cast(library[f"launch_{name}"], c_void_p).value,
                threads,
                [" ".join(type) for type in types],
                (start, stop - start),
            )
            for name, (threads, types) in signatures.items()
        }

    def run(self, kernel, words, blocks, threads):
        arguments = (c_long * len(words))(*words)
        is_sound = self.native.run_grid(
            kernel.entry, arguments, blocks, threads, self.is_backwards, *kernel.shared_memory
        )
        assert is_sound, "a block's threads wait in different places"
