"""Programs that were written against a release keep working, so its names, arguments and flags stay.

`public_interface.txt` lists them, one to a line. A new public name adds its lines. No line is ever changed or removed.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import numpy as np
import typer

import relaxvm
import relaxvm.onnxruntime
import relaxvm.ray
from relaxvm import byoc, cli, ir
from relaxvm.frontend import backend
from relaxvm.ir.primitive import PRIMITIVES
from relaxvm.quantizer.accuracy import Accuracy, Comparison
from relaxvm.tools.diff.change import Change
from relaxvm.tools.diff.findings import Diff
from relaxvm.tools.verify.findings import Check, Verification
from relaxvm.tuner.summary import Summary
from relaxvm.vm.builtins import BUILTINS
from relaxvm.vm.bytecode import TensorSpec
from relaxvm.vm.libraries import Operand
from relaxvm.vm.profiling.timing import Timing
from relaxvm.vm.sessions.session import Session
from tests.support import module_of

LISTED = Path(__file__).with_name("public_interface.txt")

# Users are handed these but never construct them. Each comes with the members that the docs name, or None for all.
RESULTS = {
    "Accuracy": (Accuracy, {"layers", "outputs", "table", "warning"}),
    "Comparison": (Comparison, {"name", "snr", "agreement"}),
    "Change": (Change, None),
    "Diff": (Diff, None),
    "Check": (Check, None),
    "Verification": (Verification, None),
    "Summary": (Summary, {"table", "time_table"}),
    "TensorSpec": (TensorSpec, {"name", "dtype", "shape"}),
    "Operand": (Operand, {"dtype", "shape", "nbytes", "is_constant", "view"}),
    "Session": (Session, None),
    "Timing": (Timing, None),
    "relaxvm.Executable": (relaxvm.Executable, {"inputs", "outputs", "save", "as_text", "stats"}),
    "relaxvm.ir.Value": (ir.Value, {"dtype", "shape", "rank", "data"}),
    "relaxvm.ir.Function": (ir.Function, {"name"}),
    "relaxvm.byoc.Found": (byoc.Found, {"attributes"}),
}
PATTERNS = (byoc.Pattern, byoc.Match, byoc.AnyOf)  # only their constructors are public


def parameter_lines(name, function):
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for position, parameter in enumerate(parameters):
        text = str(parameter.replace(annotation=inspect.Parameter.empty))
        if callable(parameter.default) and parameter.default is not parameter.empty:
            text = f"{parameter.name}=<function>"
        is_named = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        yield f"{name}: {'keyword' if is_named else f'argument {position}'} {text}"


def member_lines(name, cls, documented=None):
    members = {member for member in dir(cls) if not hasattr(Exception, member)}
    if dataclasses.is_dataclass(cls):
        members |= {field.name for field in dataclasses.fields(cls)}
    for member in members if documented is None else members & documented:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(cls, member, None)):
                yield from parameter_lines(f"{name}.{member}", method)


def python_lines():
    for module in (relaxvm, ir, byoc, backend, relaxvm.ray, relaxvm.onnxruntime):
        for member in module.__all__:
            name, item = f"{module.__name__}.{member}", getattr(module, member)
            yield name
            if name in RESULTS or (inspect.isclass(item) and issubclass(item, Exception)):
                continue
            if isinstance(item, enum.EnumType):
                yield from (f"{name}.{choice.name}" for choice in item)
                continue
            yield from parameter_lines(name, item)
            if inspect.isclass(item) and item not in PATTERNS:
                yield from member_lines(name, item)
    for name, (cls, documented) in RESULTS.items():
        yield from member_lines(name, cls, documented)


def command_lines():
    root = typer.main.get_command(cli.app)
    for name, command in {"": root, **root.commands}.items():
        heading = f"$ relaxvm {name}".strip()
        yield heading
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield from (f"{heading}: argument {position}" for position in range(len(arguments)))
        for option in command.params:
            if option not in arguments:
                yield from (f"{heading}: {flag}" for flag in (*option.opts, *option.secondary_opts))


def report_lines():
    x = np.ones((2, 3), np.float32)
    report = relaxvm.explain(relaxvm.VirtualMachine(relaxvm.compile(module_of(abs, x))), "main", x, repeat=1)
    yield from (f"column {column}" for row in report.calls for column in row)
    yield from (f"configuration {key}" for key in report.configuration)


def current_lines():
    """Executables call builtins by name, and backends match primitives by name."""
    names = [*(f"builtin {name}" for name in BUILTINS), *(f"primitive {name}" for name in PRIMITIVES)]
    return {*python_lines(), *command_lines(), *report_lines(), *names}


def test_the_public_interface_is_the_listed_one():
    listed, current = set(LISTED.read_text().splitlines()), current_lines()
    required = {line.partition("=")[0] for line in current}  # an argument may come to have a default
    assert sorted(listed - current - required) == [], "these were released, and are gone"
    assert sorted(current - listed) == [], "these are new; list them if they are meant to be public"
