"""Templates that work along an axis: softmax, layer normalization, reductions and running sums."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from relaxvm.codegen.cpu.builder import INTERLEAVE, CpuBuilder
from relaxvm.codegen.cpu.isa import Cpu
from relaxvm.codegen.cpu.lines.columns import Columns, ColumnVector, NarrowColumns, ShortColumns, ShortRows
from relaxvm.codegen.cpu.lines.line import Line, Lines
from relaxvm.codegen.cpu.lines.row import Row
from relaxvm.codegen.cpu.versions import emit_for_likely_sizes, emit_versions
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.kernels.workload import Workload
from relaxvm.codegen.tir import long_sums
from relaxvm.ir import dims, ops, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.ops.reduction import COMBINERS, finish_reduction, log_sum_exp, running_combiner
from relaxvm.ir.scalar import Expr

Algorithm = Callable[[Line], None]

_SHORT_ROW, _NARROW_PLANE, _SHORT_SUM = 3, 6, 12  # vectors
_SMALL_PLANE = 8192  # elements, which fit L1
_FEW_STREAMS = 8  # more may evict one another from it


def softmax(line: Line) -> None:
    peak = line.load_and_reduce(Opcode.FAST_MAXIMUM)  # a NaN spreads through the sum
    if line.attrs["log"]:
        logarithm = log_sum_exp(lambda term: line.reduce(Opcode.ADD, lambda at: term(line.copy(at))), peak)
        log_total = line.var("log_total", logarithm)
        line.write(lambda x: x - peak - log_total)
    else:
        total = line.reduce(
            Opcode.ADD, lambda at: scalar.apply(Opcode.EXP_NONPOSITIVE, line.copy(at) - peak), keep=True
        )
        scale = line.var("scale", 1 / total)
        line.write(lambda power: power * scale)


def layer_norm(line: Line) -> None:
    if "is_rms" in line.attrs:
        line.load()
        mean: Expr = scalar.Const(line.dtype, 0)
    else:
        mean = line.var("mean", finish_reduction(line.load_and_reduce(Opcode.ADD), "mean", (line.length,)))
    squares = line.reduce(Opcode.ADD, lambda at: (line.copy(at) - mean) * (line.copy(at) - mean))
    variance = finish_reduction(squares, "mean", (line.length,))
    scale = line.var("scale", 1 / scalar.apply(Opcode.SQRT, variance + line.attrs["epsilon"]))
    line.write(lambda x: (x - mean) * scale)


def reduce(line: Line) -> None:
    method = line.attrs["method"]
    line.write_total(finish_reduction(line.reduce(COMBINERS[method], line.read), method, (line.length,)))


def cumsum(line: Line) -> None:
    """Each line is summed in order, since rounding in another order could make a sum of positive terms decrease."""
    k, combiner = line.k, running_combiner(line.attrs)
    identity, size = scalar.identity(combiner, line.dtype), long_sums.LONGEST_UNSPLIT
    with line.in_order() as (read, result):
        if not line.is_long_sum(combiner):
            total = line.var("total", identity)
            for position in k.range("j", line.length):
                updated = scalar.apply(combiner, total, read((position,)))
                line.assign((total, updated), result((position,), updated))
            return
        earlier = line.var("earlier", identity)
        for piece in k.range("piece", dims.ceildiv(line.length, size)):
            total = line.var("total", identity)
            for position in k.range("j", dims.minimum(line.length, (piece + 1) * size), start=piece * size):
                updated = total + read((position,))
                line.assign((total, updated), result((position,), earlier + updated))
            line.assign((earlier, earlier + total))


def _emit(algorithm: Algorithm, k: CpuBuilder, workload: Workload) -> None:
    emit_for_likely_sizes(k, workload, partial(_emit_lines, algorithm), _innermost_extent, 2 * k.lanes("float32"))


def _innermost_extent(workload: Workload) -> Shape:
    """Of the loop in which the operand is contiguous, or of an axis after the lines' of which it takes one element."""
    lines = Lines(workload)
    if strides := lines.unknown_strides():
        return strides
    if lines.length == 1 or lines.shape == (1,):
        return ()
    return lines.extents[-1:] if lines.is_contiguous() else lines.shape[-1:]


def _emit_lines(algorithm: Algorithm, k: CpuBuilder, workload: Workload) -> None:
    lines = Lines(workload)

    def emit_as(kind: type[Row | Columns], k: CpuBuilder) -> None:
        with kind.each(k, lines) as line:
            algorithm(line)

    count, lanes = lines.shape[-1], k.cpu.lanes(lines.dtype)
    is_narrow = algorithm is softmax and isinstance(count, int) and 1 < count <= lanes // 2
    penalty = _against_columns(algorithm, lines, k.cpu)
    columns = NarrowColumns if is_narrow and lines.length != 1 else Columns
    versions = [(penalty, partial(emit_as, columns)), (0, partial(emit_as, Row))]
    if not lines.needs_copy and count != 1:
        versions[:0] = [
            (penalty + _against_short_columns(lines, lanes), partial(emit_as, ShortColumns)),
            (penalty + dims.is_less(lanes, count), partial(emit_as, ColumnVector)),
        ]
    if algorithm is reduce and count != 1 and len(lines.extents) == 1:
        is_long = dims.is_less(_SHORT_SUM * lanes, lines.length)
        versions.insert(-1, (is_long + dims.is_less(count, INTERLEAVE), partial(emit_as, ShortRows)))
    emit_versions(k, versions)


def _against_short_columns(lines: Lines, lanes: int) -> Dim:
    """Going down one vector's column suits rows few enough to be streamed together, or a small and narrow plane."""
    count, streams = lines.shape[-1], lines.length * (2 if lines.is_running else 1)
    is_large = dims.is_less(_NARROW_PLANE * lanes, count) + dims.is_less(_SMALL_PLANE, count * lines.length)
    return dims.is_less(_FEW_STREAMS, streams) * is_large + dims.is_less(count, lanes)


def _against_columns(algorithm: Algorithm, lines: Lines, cpu: Cpu) -> Dim:
    """Zero for the sizes at which vectors are best taken across lines."""
    lanes, count = cpu.lanes(lines.dtype), lines.shape[-1]
    too_few = dims.is_less(count, lanes // 2)
    # The passes over a short row wait for one another, which takes longer than transposing it.
    against_transposing = too_few + dims.is_less(_SHORT_ROW * lanes, lines.length)
    if_suited = against_transposing if lines.is_gathered_across(cpu) else 0
    if algorithm is reduce:
        return if_suited if lines.suits_columns(cpu) else 1
    if not lines.needs_copy:
        return int(count == 1)
    if algorithm is cumsum:  # along a row it is scalar, so even transposing the lines pays off
        return too_few
    return if_suited if lines.suits_columns(cpu) and count != 1 else against_transposing


TEMPLATES = tuple(
    Template("rows", partial(_emit, algorithm), (op,))
    for op, algorithm in {
        ops.SOFTMAX: softmax,
        ops.LAYER_NORM: layer_norm,
        ops.CUMSUM: cumsum,
        ops.REDUCE: reduce,
    }.items()
)
