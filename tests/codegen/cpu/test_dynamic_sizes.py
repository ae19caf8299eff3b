"""One build at many sizes, on both sides of each that picks another way through a kernel."""

import itertools

import numpy as np
import pytest

import relaxvm
from relaxvm import pipeline
from tests.codegen.seeded import CPUS
from tests.support import assert_close, normal, onnx_model, onnx_session

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 70]
IMAGES = [(2, 4, height, width) for height, width in zip(itertools.cycle([5, 2, 37]), WIDTHS)]
SHALLOW = [(3, 300, 4), (2, 256, 32), (2, 259, 33), (1, 255, 1), (5, 20, 2), (2, 43, 7)]
SMALL = [(5, side, depth) for side, depth in zip([*WIDTHS, 49, 128, 129], itertools.cycle([3, 17, 1, 64]))]
SMALL += [(4, 20, 65), (3, 20, 5), (700, 7, 2), (4, 9, 0), (4, 0, 3)]
CONSTANTS = {
    "pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "wide_pads": np.int64([0, 0, 0, 3, 0, 0, 1, 2]),
    "third": np.int64([2]),
    "axis": np.int64(2),
    "two": np.int64([2]),
    "scales": np.float32([1, 1, 1.5]),
    "w": normal(4, 270),
    "positions": np.arange(24).reshape(2, 4, 3) % 5,
}
CASES = {
    "edge": ('y = Pad<mode="edge">(x, wide_pads)', IMAGES),
    "reflect": ('y = Pad<mode="reflect">(x, pads)', IMAGES[1:]),
    "zeros": ("p = Pad(x, wide_pads)  y = Neg(p)", IMAGES),
    "concatenation": ("n = Neg(x)  y = Concat<axis=3>(x, n)", IMAGES),
    "stacked rows": ("n = Neg(x)  y = Concat<axis=2>(x, n)", IMAGES),
    "running sum": ('p = Pad<mode="edge">(x, pads)  s = CumSum(p, axis)  y = Transpose<perm=[0, 1, 3, 2]>(s)', IMAGES),
    "pixel shuffle": ("y = DepthToSpace<blocksize=2>(x)", IMAGES),
    "columns": ("y = ReduceSum(x, third)", [*IMAGES, (1, 40, 3, 1100), (1, 2, 600, 9)]),
    "top": ("y, at = TopK<axis=1>(x, two)", [(2, 3, 1), (3, 4, 300), (2, 130, 9), (1, 257, 1), (2, 1100, 2)]),
    "gather": ("y = GatherElements<axis=1>(x, positions)", [(2, 5, 3), (2, 6, 4), (3, 5, 3)]),
    "shallow product": ("t = Transpose<perm=[0, 2, 1]>(x)  n = Neg(t)  y = MatMul(x, n)", SHALLOW),
    "small products": ("t = Transpose<perm=[0, 2, 1]>(x)  p = MatMul(x, t)  y = Relu(p)", SMALL),
    "small oblong products": ("t = Transpose<perm=[0, 2, 1]>(x)  p = MatMul(x, t)  y = MatMul(p, x)", SMALL),
    "rows of signals": ('y = Resize<mode="linear">(x, , scales)', [(1, 1, 9), (8, 1, 30), (3, 7, 4), (2, 20, 50)]),
    "blocks of blocks": (
        "s = SpaceToDepth<blocksize=2>(x)  y = SpaceToDepth<blocksize=2>(s)",
        [(1, 2, 4, 4), (2, 1, 12, 72)],
    ),
    "one row": ("row = ReduceMean<axes=[0]>(x)  t = Transpose(x)  y = MatMul(row, t)", [(70, 9), (5, 80), (56, 3)]),
    "shallow weights": ("p = MatMul(x, w)  y = Relu(p)", [(3, 100, 4), (1, 255, 4), (1, 1, 4)]),
}


@pytest.mark.parametrize(
    ("name", "cpu"), [*zip(CASES, itertools.cycle(CPUS)), *((name, CPUS[1]) for name in [*CASES][::3])]
)
@pytest.mark.sampled
def test_each_size_gives_the_right_result(name, cpu):
    body, shapes = CASES[name]
    model = onnx_model(f"(float[{','.join('abcd'[: len(shapes[0])])}] x) => (y) {{ {body} }}", **CONSTANTS)
    module = pipeline.Recipe(cpu).module_of(model, None)
    vm, reference = relaxvm.VirtualMachine(pipeline.build(module, cpu), threads=3), onnx_session(model)
    for shape in shapes:
        inputs = {"x": normal(*shape)}
        assert_close(vm.run(inputs), reference(inputs), atol=1e-4)
