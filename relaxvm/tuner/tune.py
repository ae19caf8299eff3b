"""`relaxvm.tune`."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from relaxvm import files, ir, pipeline
from relaxvm.codegen.kernels.target import Target
from relaxvm.codegen.tuning import database as databases
from relaxvm.codegen.tuning.apply import Tuning
from relaxvm.errors import Error, TuningWarning, format_shape, reporting_out_of_memory
from relaxvm.ir.dims import Shape, Symbol
from relaxvm.tools.inputs import default_size
from relaxvm.tuner import in_place
from relaxvm.tuner.bench import BUSY_DEPTH, ROW, Request
from relaxvm.tuner.cost_model import CostModel
from relaxvm.tuner.schedule import TaskTuner, run_tasks
from relaxvm.tuner.summary import BUILDING, IMPORTING, MEASURING, OTHER, Summary
from relaxvm.tuner.tasks import Task, extract_tasks
from relaxvm.tuner.trials import TuningContext
from relaxvm.tuner.worker import RemoteWorkers, Worker
from relaxvm.vm.executable import Executable

_LARGEST_SWEEP = 48 << 20  # bytes; more than most last-level caches hold
_GRACE = 0.03  # of the budget, for a measurement that is under way
_STARTUP_SECONDS = 120
_CHECKING_SHARE = 0.3  # the most of the budget that checking the winners in the whole model may take
_IN_PLACE = 0.99  # the most of the default's time that a winner may take inside the model

Shapes = Mapping[str, Sequence[int | str]]


@reporting_out_of_memory("tuning")
@files.tracking_inputs()
def tune(
    model: Any,
    target: str = "llvm",
    *,
    database: str | os.PathLike[str],
    budget: float,
    shapes: Shapes | None = None,
    threads: int | None = None,
    offload: Sequence[str] = (),
    dtype: str | None = None,
    winograd: bool = True,
    workers: RemoteWorkers | None = None,
    progress: Callable[[Summary], object] | None = None,
) -> Summary:
    """Searches for `budget` seconds for faster configs of a model's kernels, and appends to `database` as it goes.

    `shapes` gives the sizes at which dynamic dimensions are measured. The other options are those that the model will
    be compiled with. `workers` has a Ray cluster measure, rather than this machine. `progress` is called with the
    summary so far after each trial.
    """
    start = time.perf_counter()
    summary = Summary()
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf:
        raise Error(f"budget must be a positive number of seconds, not {budget!r}")
    if workers is not None and not isinstance(workers, RemoteWorkers):
        raise Error(f"workers must be a relaxvm.ray.Workers, not {workers!r}")
    recipe = pipeline.Recipe.of(target, offload, dtype, winograd, threads=threads)
    threads = pipeline.tuning_threads(recipe.target, threads)
    earlier = _earlier_records(database, recipe.target, threads)

    # The model is tuned with its dynamic shapes. The winners are also tried on the model with static shapes.
    pinned = recipe.module_of(model, shapes) if shapes and not isinstance(model, ir.Module) else None
    try:
        module = recipe.module_of(model, None)
    except Error:
        if pinned is None:
            raise
        module, pinned = pinned, None  # it compiles only with these shapes
    sizes = _sizes(module, shapes or {}, summary.remarks)
    databases.append(database, [])  # creates it, and fails early if it cannot be written
    tasks, footprint = extract_tasks(recipe.lowered(module), sizes, recipe.target)
    pinned_tasks = _pinned_tasks(recipe, pinned, shapes or {}, tasks) if pinned and sizes else {}
    sweep = sweep_for(recipe.target)

    def report() -> None:
        summary.seconds[OTHER] += time.perf_counter() - start - sum(summary.seconds.values())
        if progress:
            progress(summary)

    with closing(workers(sweep, threads) if workers else Worker()) as pool:
        context = TuningContext(
            target=recipe.target,
            threads=threads,
            winograd=winograd,
            database=database,
            sweep=sweep,
            footprint=min(footprint, _LARGEST_SWEEP),
            summary=summary,
            deadline=start + budget * (1 + _GRACE),
            workers=pool,
        )
        cost_model = CostModel()
        tuned = [TaskTuner(context, task, pinned_tasks.get(task.node), cost_model, earlier) for task in tasks]
        summary.tasks = [tuner.summary for tuner in tuned]
        summary.seconds[IMPORTING] = time.perf_counter() - start
        _check_runnable(context)
        run_tasks(context, tuned, lambda: start + budget - _seconds_to_check(tuned, budget), report)
        if _seconds_to_check(tuned, budget):
            _check_in_place(context, recipe, module, shapes or {}, tuned, start + budget)
    if missed := sum(not (task.trials or task.is_terminated) for task in summary.tasks):
        summary.remarks.append(f"The budget ran out before {missed} of the {len(tasks)} tasks were measured.")
    report()
    return summary


def _earlier_records(path: files.PathLike, target: Target, threads: int) -> list[databases.Record]:
    if isinstance(path, str | os.PathLike):  # `read` refuses anything else
        if not os.path.exists(path):
            return []
        if Path(path).is_fifo():
            raise Error(f"'{path}' is a pipe, but tuning reads its database and appends to it; give a file")
    records = databases.read(path)
    return [record for record in records if (record.target, record.threads) == (target.tuning_description, threads)]


def _pinned_tasks(recipe: pipeline.Recipe, pinned: ir.Module, shapes: Shapes, tasks: Sequence[Task]) -> dict[str, Task]:
    """The tasks of the model with static shapes that are not among `tasks`, by their first node."""
    known = {task.workload for task in tasks}
    extracted = extract_tasks(recipe.lowered(pinned), _sizes(pinned, shapes, []), recipe.target)
    return {task.node: task for task in extracted.tasks if task.workload not in known}


def _seconds_to_check(tasks: Sequence[TaskTuner], budget: float) -> float:
    """The time to reserve for `_check_in_place`. Zero if there is no winner, or if it would take too long."""
    building = sum(task.build_seconds for task in tasks)
    running = sum((task.summary.default_microseconds or 0) * task.task.weight for task in tasks) / 1e6
    seconds = 3 * building + max(8 * in_place.FEWEST_ROUNDS * running, min(0.02 * budget, 5))
    return seconds if any(task.winner for task in tasks) and seconds < _CHECKING_SHARE * budget else 0


def _check_in_place(
    context: TuningContext,
    recipe: pipeline.Recipe,
    module: ir.Module,
    shapes: Shapes,
    tasks: Sequence[TaskTuner],
    deadline: float,
) -> None:
    """Withdraws the winners that are no faster inside the whole model."""
    with context.timing(BUILDING), warnings.catch_warnings(action="ignore", category=TuningWarning):
        tuning = Tuning(context.database, context.target.tuning_description, context.threads, recipe.winograd)
        builds = [recipe.build(module, tuning=choice) for choice in (None, tuning)]
    try:
        with context.timing(MEASURING):
            ratios = context.workers.run(
                in_place.ratios_by_node, builds, shapes, context.threads, deadline - time.perf_counter()
            )
    except Error as error:
        context.summary.remarks.append(f"The winners could not be checked inside the model: {error}")
        return
    for task in tasks:
        if ratios.get(task.task.node, 0) > _IN_PLACE:
            task.withdraw()


def _sizes(module: ir.Module, shapes: Shapes, remarks: list[str]) -> dict[Symbol, int]:
    """The size at which to measure each dynamic dimension."""
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must be a dict from the inputs' names to their shapes, not {shapes!r}")
    params = [param for function in module.functions.values() for param in function.body.params]
    sizes: dict[Symbol, int] = {}
    names = [param.name for param in params]
    for name in shapes:
        if name not in names:
            raise Error(f"there is no input named '{name}'; there are {', '.join(map(repr, names))}")
    for param in params:
        if param.name in shapes and not _bind(param.shape, shapes[param.name], sizes):
            declared = format_shape(param.shape)
            raise Error(f"input '{param.name}' has shape {declared}, which cannot be {shapes[param.name]!r}")
    for param in params:
        for axis, dim in enumerate(param.shape):
            if isinstance(dim, Symbol) and dim not in sizes:
                sizes[dim] = default_size(axis)
                remarks.append(
                    f"The dimension '{dim}' was tuned at {sizes[dim]}; give the inputs' shapes for another size."
                )
    return sizes


def _bind(declared: Shape, given: Any, sizes: dict[Symbol, int]) -> bool:
    """Adds the given sizes of the declared symbols to `sizes`, and returns whether the shapes are compatible."""
    if not isinstance(given, Sequence) or len(given) != len(declared):
        return False
    for dim, size in zip(declared, given, strict=True):
        if isinstance(size, str):
            continue
        if not isinstance(size, Integral) or int(size) < 0:
            return False
        expected = sizes.setdefault(dim, int(size)) if isinstance(dim, Symbol) else dim
        if expected != int(size):
            return False
    return True


def sweep_for(target: Target) -> Executable:
    """The program that stands in for the rest of the model between a candidate's runs; see `Request`."""
    module = ir.Module()

    @module.function(x=("float32", ("rows", ROW)))
    def main(x: ir.Value) -> ir.Value:
        return ir.reduce_sum(x, 1)

    @module.function(x=("float32", ("rows", BUSY_DEPTH)))
    def busy(x: ir.Value) -> ir.Value:
        # Ones would be stored as bfloat16, and each worker would start by importing ml_dtypes, which is slow.
        return x @ ir.constant([[0.1] * BUSY_DEPTH] * BUSY_DEPTH, "float32")

    return pipeline.build(module, target)


def _check_runnable(context: TuningContext) -> None:
    request = Request([context.sweep], [("float32", [1, ROW])], context.sweep, 0, context.threads, 1, 0)
    try:
        failure = context.measure(request, _STARTUP_SECONDS).failure
    except Error as error:
        raise Error(f"tuning measures on this machine, but {error}") from None
    if failure:
        raise Error(f"the process that measures candidates {failure} as it started; try `relaxvm doctor`")
