"""Dimensions as text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from relaxvm.ir.dims.polynomials import (
    INFIX,
    OVERLOADS,
    Apply,
    Dim,
    Monomial,
    Polynomial,
    Symbol,
    terms,
)


def format_dim(dim: Dim, names: Mapping[Symbol, str] | None = None, known: dict[object, str] | None = None) -> str:
    """`known` keeps the texts of dimensions and monomials, from one call to the next with the same names."""
    if isinstance(dim, int):
        return str(dim)
    if isinstance(dim, Symbol):
        return dim.label if names is None else names[dim]
    known = {} if known is None else known

    def operand(arg: Dim) -> str:
        text = format_dim(arg, names, known)
        is_infix = isinstance(arg, Polynomial) or (isinstance(arg, Apply) and arg.function in INFIX)
        return f"({text})" if is_infix else text

    def magnitude(monomial: Monomial, factor: int) -> str:
        if not monomial:
            return str(factor)
        if monomial not in known:
            known[monomial] = "*".join(map(operand, monomial))
        return known[monomial] if factor == 1 else f"{known[monomial]}*{factor}"

    if dim not in known:
        if not isinstance(dim, Apply):
            known[dim] = join_terms([(n, magnitude(atoms, abs(n))) for atoms, n in terms_constant_last(dim)])
        elif dim.function in INFIX:
            known[dim] = INFIX[dim.function].join(map(operand, dim.args))
        else:
            known[dim] = f"{dim.function}({', '.join(format_dim(arg, names, known) for arg in dim.args)})"
    return known[dim]


def terms_constant_last(dim: Dim) -> list[tuple[Monomial, int]]:
    items = list(terms(dim).items())
    return items[1:] + items[:1] if items and not items[0][0] else items


def join_terms(texts: Iterable[tuple[int, str]]) -> str:
    """Writes a sum, from each term's coefficient and the text of its magnitude."""
    total = ""
    for factor, text in texts:
        if total:
            total += f" - {text}" if factor < 0 else f" + {text}"
        else:
            total = f"-{text}" if factor < 0 else text
    return total or "0"


OVERLOADS["format"] = format_dim
