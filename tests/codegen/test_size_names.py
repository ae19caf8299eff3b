"""Signatures and memory plans show sizes in the model's own names."""

import relaxvm
from tests.support import normal, onnx_model


def test_sizes_that_depend_on_data_go_by_the_models_names(tmp_path):
    text = """(float[n] x, int64[2] s, int64[2] t) => (float[rows, unk__7] y, float[hits] z, w) {
        a = ConstantOfShape(s)  b = ConstantOfShape(t)  c = Add(a, b)  d = Softmax(c)  y = Softmax<axis = 0>(d)
        positive = Greater(x, zero)  z = Compress(x, positive)  w = Concat<axis = 0>(x, x) }"""
    executable = relaxvm.compile(onnx_model(text, zero=normal()), dump=tmp_path)
    assert [spec.shape for spec in executable.outputs] == [("rows", "y_1"), ("hits",), ("n*2",)]
    assert "rows*y_1*4" in executable.stats()
    graph = (tmp_path / "00-import.txt").read_text()
    assert "max(0, a_0)" in graph and "max(0, b_1)" in graph and "size" not in graph
