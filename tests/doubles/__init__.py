"""Stand-ins for a GPU, under which the production code runs unchanged.

`driver` is libcuda, `kernels` runs the generated CUDA C on the CPU, `cudnn` and `cublas` let the real libraries
build their descriptors and then compute what those say, and `cupy` gives arrays in the double's memory.
"""

import functools
import os
import sys
from contextlib import contextmanager
from pathlib import Path

FOLDER_VARIABLE = "RELAXVM_TEST_DOUBLE"  # hands the compiled kernels' sources on to child processes

_installed = None


def install(folder):
    """Lasts as long as the process, since the bindings look the driver's functions up once."""
    global _installed
    from relaxvm.codegen.cuda import compiler
    from relaxvm.vm.cuda import driver as production
    from tests.doubles import cublas, cudnn, cupy, driver, kernels

    folder = Path(os.environ.setdefault(FOLDER_VARIABLE, str(folder)))
    _installed = double = driver.Driver(kernels.Emulator(folder))
    compiler.compile_source = double.emulator.remembering(compiler.compile_source)
    real, wrappers = production.load_library, {"cudnn": cudnn.Cudnn, "cublasLt": cublas.Cublas}
    production.load_library = functools.cache(
        lambda name: wrappers[name](double, real(name)) if name in wrappers else real(name)
    )
    sys.modules["cupy"] = cupy.Cupy(double)
    return double


@contextmanager
def running_backwards():
    if _installed:
        _installed.emulator.is_backwards = True
    try:
        yield
    finally:
        if _installed:
            _installed.emulator.is_backwards = False
