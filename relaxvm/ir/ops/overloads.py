"""Connects Python's operators on values, such as `a + b`, to the functions that emit them."""

from relaxvm.ir.graph import OVERLOADS
from relaxvm.ir.ops import elementwise, linear

OVERLOADS.update(
    add=elementwise.add,
    subtract=elementwise.subtract,
    multiply=elementwise.multiply,
    divide=elementwise.divide,
    floor_divide=elementwise.floor_divide,
    mod=elementwise.mod,
    power=elementwise.power,
    negative=elementwise.negative,
    absolute=elementwise.absolute,
    less=elementwise.less,
    less_equal=elementwise.less_equal,
    logical_and=elementwise.logical_and,
    logical_or=elementwise.logical_or,
    logical_not=elementwise.logical_not,
    matmul=linear.matmul,
)
