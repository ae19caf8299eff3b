"""Kernels with several loop nests, of which the sizes pick one at run time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from relaxvm.codegen.cpu.builder import CpuBuilder
from relaxvm.codegen.kernels.loop_nest import divisions_in
from relaxvm.codegen.kernels.workload import Workload
from relaxvm.codegen.tir.nodes import For, Let
from relaxvm.ir import dims
from relaxvm.ir.dims import Apply, Dim, Shape, Symbol

Sizes = Mapping[Symbol, Dim]
Version = tuple[Dim, Callable[[CpuBuilder], None]]  # a penalty that is zero where it applies, and what writes it

NARROW_SIZES = (1, 2, 3, 4)
_MOST_CHANNELS = 4096  # a longer axis is taken for a length


def emit_versions(k: CpuBuilder, versions: Sequence[Version]) -> None:
    """The first that applies is the one that runs. The last must always apply."""
    # The least rank is the number of the chosen version, since a penalty puts a version behind all the others.
    ranks = [number + len(versions) * penalty for number, (penalty, _) in enumerate(versions)]
    chosen, loops = reduce(dims.minimum, ranks), []
    if isinstance(chosen, int):
        versions[chosen][1](k)
        return
    for number, (penalty, emit) in enumerate(versions):
        if dims.lower(penalty) <= 0 and number <= dims.upper(chosen):
            part = replace(k.kernel, body=[])  # it shares the list of scratch buffers
            emit(CpuBuilder(part, k.cpu))
            *before, loop = part.body
            assert isinstance(loop, For)
            for statement in before:
                k.add(statement)
            loops.append((dims.is_less(_distance(chosen, number), 1), loop))
    with k.parallel([sum(applies * loop.stop for applies, loop in loops)], part.cycles) as (item,):
        for applies, loop in loops:
            with k.if_positive(applies):
                for statement in (Let(loop.symbol, item), *loop.body):
                    k.add(statement)


def _distance(a: Dim, b: Dim) -> Dim:
    return dims.maximum(dims.maximum(a - b, b - a), 0)


def emit_for_likely_sizes(
    k: CpuBuilder,
    workload: Workload,
    emit: Callable[[CpuBuilder, Workload], None],
    extents: Callable[[Workload], Shape],
    short: int = 0,
) -> None:
    """A version for each likely guess at the sizes, and one for all others. `extents` are of the innermost loops.

    Extents of at most `short` get a version too, whose loops are written for that bound.
    """
    usual = _usual_sizes(workload)
    likely = workload.assuming(usual)
    # An axis that only a guess fixes may be an image's height, rather than its channels.
    may_be_narrow = any(isinstance(size, int) for size in usual.values()) or may_have_dynamic_channels(likely)
    groups = [dims.symbols_of([size]) for size in extents(likely)] if may_be_narrow else []
    symbols = dict.fromkeys(symbol for group in groups if len(group) == 1 for symbol in group)
    narrow: list[dict[Symbol, Dim]] = [{symbol: size} for symbol in symbols for size in NARROW_SIZES]
    narrow += [{symbol: dims.minimum(symbol, short)} for symbol in symbols if short]
    guesses = [{symbol: dims.substitute(size, own) for symbol, size in usual.items()} | own for own in narrow]
    emit_for_sizes(k, workload, emit, [*guesses, usual, {}] if usual else [*guesses, {}])


def emit_for_sizes(
    k: CpuBuilder, workload: Workload, emit: Callable[[CpuBuilder, Workload], None], guesses: Sequence[Sizes]
) -> None:
    def version(sizes: Sizes) -> Version:
        return sum(_distance(*pair) for pair in sizes.items()), lambda k: emit(k, workload.assuming(sizes))

    emit_versions(k, [*map(version, guesses)])


def may_have_dynamic_channels(workload: Workload) -> bool:
    """Where a tensor's channels are fixed, its dynamic axes are lengths, which are seldom short."""
    shape = (workload.anchor.inputs[0] if workload.anchor else workload.result).shape
    has_fixed_channels = len(shape) < 2 or (dims.upper(shape[1]) <= _MOST_CHANNELS and not workload.has_lookups)
    return not has_fixed_channels and (shape[-1] == 1 or not isinstance(shape[-1], int) or workload.has_lookups)


def _usual_sizes(workload: Workload) -> dict[Symbol, Dim]:
    """Those at which axes do not broadcast and divide evenly, where that makes for much better loops."""
    if not dims.symbols_of(buffer.size for buffer in workload.buffers):
        return {}
    guesses: dict[Symbol, Dim] = {}
    for size, full in workload.conditions("broadcasts"):
        other = full.args[0] if isinstance(full, Apply) and full.function == "broadcast" else full
        if (
            isinstance(size, Symbol)
            and size != other
            and (isinstance(other, int) or may_have_dynamic_channels(workload))
        ):
            guesses.setdefault(size, other)
        elif isinstance(other, int) and len(symbols := dims.symbols_of([size])) == 1:
            (symbol,) = symbols  # as in 2*w, after an upsampling
            step, start = dims.stride_of(size, symbol), dims.estimate(size, 0)
            if isinstance(step, int) and step > 0 and start <= other and (other - start) % step == 0:
                guesses.setdefault(symbol, (other - start) // step)
        elif len(symbols := dims.symbols_of([full])) == 1 and size != full:
            (symbol,) = symbols  # as between the halves of a split
            even = {symbol: symbol // 2 * 2}
            if dims.substitute(size, even) == dims.substitute(full, even):
                guesses.setdefault(symbol, even[symbol])
    for part, whole in workload.conditions("at_most"):  # as of GatherElements, whose positions usually cover the data
        if isinstance(whole, Symbol) and isinstance(part, int) and workload.anchor is None and workload.has_lookups:
            guesses.setdefault(whole, part)
    units: dict[Symbol, int] = {}
    for sizes in workload.conditions("equal"):  # as in space-to-depth, whose blocks must divide the image
        for dividend, divisor in (atom.args for size in sizes for atom in divisions_in(size)):
            if isinstance(dividend, Symbol) and isinstance(divisor, int):
                units[dividend] = math.lcm(units.get(dividend, 1), divisor)
    return {symbol: symbol // unit * unit for symbol, unit in units.items()} | guesses
