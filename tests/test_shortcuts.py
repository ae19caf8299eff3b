"""The tests' own shortcuts must hide no fault."""

import pytest

import relaxvm
from relaxvm import ir, pipeline
from relaxvm.ir.types import TensorType
from tests.support import module_of, normal

DAMAGE = {
    "order": lambda nodes: nodes.reverse(),
    "input": lambda nodes: nodes[1].inputs.__setitem__(0, nodes[1].output),
    "attribute": lambda nodes: nodes[1].attrs.update(perm=(0, 1)),
    "type": lambda nodes: setattr(nodes[0].output, "type", TensorType("int32", (2, 3))),
}


@pytest.mark.parametrize("part", DAMAGE)
def test_a_graph_that_is_damaged_in_place_is_verified_again(part):
    module = module_of(lambda x: ir.transpose(ir.relu(x), (1, 0)), normal(2, 3))
    pipeline.verify(module)
    DAMAGE[part](module.functions["main"].body.nodes)
    with pytest.raises(relaxvm.Error, match="malformed"):
        pipeline.verify(module)
