"""ONNX's node tests, and those of them that are refused.

As a script, it rewrites docs/operators.md, after adding the installed ONNX Runtime's operators to their list.
"""

import functools
import re
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import onnx
from onnx.backend.test.loader import load_model_tests

from relaxvm.contrib_byoc.onnxruntime import runtime
from relaxvm.frontend.onnx import importer  # noqa: F401 (registers converters)
from relaxvm.frontend.onnx.definitions import definition
from relaxvm.frontend.registry import OPERATORS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
IS_CURRENT = onnx.__version__.startswith("1.24.")  # the version that the page and the refusals are for
_LINES = Path(__file__).with_name("refused.txt").read_text(encoding="utf-8").splitlines()
REFUSED = {line for line in _LINES if line and not line.startswith("#")}
# The operators that ONNX Runtime runs on a CPU. The page reads this list, so it does not vary with what is installed.
_RUNTIME_LIST = Path(__file__).with_name("onnxruntime_operators.txt")


def runtime_operators():
    return set(_RUNTIME_LIST.read_text(encoding="utf-8").split())


def installed_runtime_operators():
    """Those that have a CPU kernel, and that the onnx package does not define."""
    kernels = runtime.library().capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    return {
        f"{kernel.domain}.{kernel.op_name}".lstrip(".")
        for kernel in kernels
        if kernel.provider == "CPUExecutionProvider" and not onnx.defs.has(kernel.op_name, kernel.domain)
    }


def _runtime_sections():
    supported, refused = defaultdict(list), defaultdict(list)
    for domain, _, name in sorted(full_name.rpartition(".") for full_name in runtime_operators()):
        group = supported if OPERATORS.get(f"{domain}.{name}".lstrip(".")) else refused
        group[f"`{domain}`" if domain else "The default domain"].append(name)
    return [
        "## ONNX Runtime's own operators",
        "[ONNX Runtime's files](onnxruntime.md) says how these are compiled, and which of their forms are refused.",
        *(f"{domain}: {', '.join(names)}" for domain, names in supported.items()),
        "## ONNX Runtime's own operators that are not supported",
        "It has CPU kernels for these. [Its offload](offload.md#onnxruntime) hands their nodes to it.",
        *(f"{domain}: {', '.join(names)}" for domain, names in refused.items()),
    ]


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def is_random(case):
    """Its draws cannot match, so only its shapes and types are checked."""
    return case.name.startswith(("test_bernoulli", "test_training_dropout")) and "zero_ratio" not in case.name


def is_ill_posed(case):
    """The expansion underflows, in ONNX's own evaluator too."""
    return bool(re.fullmatch(r"test_logsoftmax_small_log_probability_float(32|64).*_expanded(_ver18)?", case.name))


def is_outdated(case):
    """Before onnx 1.24, these expected other results."""
    return not IS_CURRENT and case.name in {
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "test_maxunpool_export_with_output_shape",
        "test_resize_downsample_scales_cubic_align_corners",
        "test_resize_downsample_scales_linear_align_corners",
    }


def page():
    newest = {}
    for schema in onnx.defs.get_all_schemas():
        newest[schema.domain, schema.name] = schema.since_version
    groups = {"own": [], "body": [], None: []}
    for (domain, name), version in sorted(newest.items()):
        found = definition(onnx.NodeProto(op_type=name, domain=domain), {domain: version})
        groups[found and ("own" if found[1] else "body")].append(f"{domain}.{name}".lstrip("."))
    alone = [(case.model.graph.node[0].op_type, case.name) for case in cases() if len(case.model.graph.node) == 1]
    total, refused = Counter(op for op, _ in alone), Counter(op for op, name in alone if name in REFUSED)
    exempt = sum(map(is_ill_posed, cases()))
    passed = len(cases()) - len(REFUSED) - exempt
    paragraphs = [
        "# Operators",
        "`python -m tests.frontend.node_tests` writes this page. [ONNX support](onnx.md) has the types and the limits.",
        f"Of the {len(cases()):,} node tests in onnx {onnx.__version__.rsplit('.', 1)[0]}, {passed:,} "
        f"({passed / len(cases()):.1%}) pass on the CPU with no offload, and {len(REFUSED)} are refused. In "
        f"{sum(map(is_random, cases()))} that draw random numbers, only shapes and types are compared. The other "
        f"{exempt} expand `LogSoftmax` in a way that underflows, and ONNX's own evaluator fails them too. No model is "
        "compiled for the values of its inputs.",
        "## Imported directly",
        ", ".join(groups["own"]),
        "## Imported through ONNX's function bodies",
        ", ".join(groups["body"]),
        "## Not supported",
        ", ".join(groups[None]),
        *_runtime_sections(),
    ]
    rows = [f"| {op} | {count} | {total[op]} |\n" for op, count in sorted(refused.items())]
    table = "## Refused tests\n\nOf those with one node:\n\n| Operator | Refused | Tests |\n|---|--:|--:|\n"
    return "".join(textwrap.fill(text, 120) + "\n\n" for text in paragraphs) + table + "".join(rows)


if __name__ == "__main__":
    _RUNTIME_LIST.write_text("\n".join(sorted(runtime_operators() | installed_runtime_operators())) + "\n", "utf-8")
    PAGE.write_text(page(), encoding="utf-8")
