"""Symbolic integers, for shapes and indices alike.

A `Dim` is an int or a polynomial over symbols and a few opaque functions (floordiv, mod, min, max,
broadcast, pooled). Every operation returns a normal form, of which only one object exists. So `==` compares
identities, and is a sound test of equality.

A size's normal form is part of the keys of users' tuning records, so it must not change. Rules that go further apply
only to expressions that mention an index, such as a loop's counter.
"""

from relaxvm.ir.dims.division import ceildiv, floordiv, mod, round_up
from relaxvm.ir.dims.functions import broadcast, clamp, is_less, maximum, minimum, pooled
from relaxvm.ir.dims.offsets import flatten, stride_of, unflatten
from relaxvm.ir.dims.polynomials import (
    Apply,
    Dim,
    Monomial,
    Polynomial,
    Shape,
    Symbol,
    Symbolic,
    clear_caches,
    in_order,
    is_unwieldy,
    lower,
    product,
    symbols_of,
    terms,
    upper,
)
from relaxvm.ir.dims.proofs import at_most
from relaxvm.ir.dims.substitution import estimate, rebuilt, substitute
from relaxvm.ir.dims.text import format_dim, join_terms, terms_constant_last
