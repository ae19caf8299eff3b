"""Real cuBLASLt keeps the descriptors. A matmul computes what they say, as NVIDIA's manual defines it."""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

from relaxvm.contrib_byoc.cublas.binding import PROTOTYPES, VALUES, HeuristicResult
from tests.doubles.driver import put
from tests.doubles.library import PartlyReal

CONSTANTS = {
    "CUBLASLT_MATRIX_LAYOUT_TYPE": 0,
    "CUBLASLT_MATRIX_LAYOUT_ORDER": 1,
    "CUBLASLT_MATRIX_LAYOUT_ROWS": 2,
    "CUBLASLT_MATRIX_LAYOUT_COLS": 3,
    "CUBLASLT_MATRIX_LAYOUT_LD": 4,
    "CUBLASLT_ORDER_COL": 0,
    "CUBLASLT_MATMUL_DESC_COMPUTE_TYPE": 0,
    "CUBLASLT_MATMUL_DESC_SCALE_TYPE": 1,
    "CUBLASLT_MATMUL_DESC_TRANSA": 3,
    "CUBLASLT_MATMUL_DESC_TRANSB": 4,
}
_ALL = CONSTANTS | VALUES
_WORKSPACE, _ALGORITHM = 1 << 12, 0xA160


class Cublas(PartlyReal):
    def __init__(self, double, library):
        super().__init__(double, library, PROTOTYPES)
        self.library = library

    def _get(self, kind, descriptor, attribute, type=c_uint32):
        value, function = type(), self.library[f"cublasLt{kind}GetAttribute"]
        size = c_size_t(ctypes.sizeof(type))
        assert not function(c_void_p(descriptor), _ALL[f"CUBLASLT_{attribute}"], byref(value), size, byref(c_size_t()))
        return value.value

    def _layout(self, descriptor):
        fields = {"TYPE": c_uint32, "ORDER": c_int, "ROWS": c_uint64, "COLS": c_uint64, "LD": c_int64}
        type, order, rows, columns, leading = (
            self._get("MatrixLayout", descriptor, f"MATRIX_LAYOUT_{name}", type) for name, type in fields.items()
        )
        assert order == _ALL["CUBLASLT_ORDER_COL"] and leading >= rows > 0 and columns > 0
        return {_ALL["CUDA_R_16F"]: "float16", _ALL["CUDA_R_32F"]: "float32"}[type], (rows, columns), (1, leading)

    def cublasLtCreate(self, handle):
        self.double.new(handle, {})

    def cublasLtDestroy(self, handle):
        self.double.destroy(handle)

    def cublasLtMatmulAlgoGetHeuristic(self, handle, matmul, a, b, c, d, preference, wanted, results, count):
        self.double.objects[handle]["alignments"] = [
            self._get("MatmulPreference", preference, f"MATMUL_PREF_MIN_ALIGNMENT_{matrix}_BYTES") for matrix in "ABCD"
        ]
        assert self._get("MatmulPreference", preference, "MATMUL_PREF_MAX_WORKSPACE_BYTES", c_uint64) >= _WORKSPACE
        result = HeuristicResult.from_address(results)
        result.algo[0], result.workspaceSize = _ALGORITHM, _WORKSPACE
        put(count, wanted, c_int)

    def cublasLtMatmul(self, handle, matmul, alpha, *rest):
        a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algorithm, workspace, size, stream = rest
        names = "COMPUTE_TYPE", "SCALE_TYPE", "TRANSA", "TRANSB", "EPILOGUE"
        *settings, epilogue = (self._get("MatmulDesc", matmul, f"MATMUL_DESC_{name}") for name in names)
        assert settings == [_ALL["CUBLAS_COMPUTE_32F"], _ALL["CUDA_R_32F"], 0, 0]
        assert [c_float.from_address(factor).value for factor in (alpha, beta)] == [1, 0]
        assert c_uint64.from_address(algorithm).value == _ALGORITHM and size >= _WORKSPACE
        assert not any(map(int.__mod__, (a, b, c, d), self.double.objects[handle]["alignments"]))
        assert self._layout(c_layout) == self._layout(d_layout)
        matrices = [(a, *self._layout(a_layout)), (b, *self._layout(b_layout)), (d, *self._layout(d_layout))]
        bias = self._get("MatmulDesc", matmul, "MATMUL_DESC_BIAS_POINTER", c_void_p)

        def work():
            self.double.view(workspace, "uint8", [size], [1]).fill(0xFF)
            left, right, output = (self.double.view(*matrix) for matrix in matrices)
            result = left.astype(np.float32) @ right.astype(np.float32)
            if epilogue & _ALL["CUBLASLT_EPILOGUE_BIAS"]:
                result += self.double.view(bias, output.dtype, (len(output), 1), (1, 0))
            assert result.shape == output.shape
            output[...] = np.maximum(result, 0) if epilogue & _ALL["CUBLASLT_EPILOGUE_RELU"] else result

        self.double.enqueue(stream, work, microseconds=10)
