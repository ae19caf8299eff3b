"""Users' files survive, pipes are read like files, and no name or shortage of memory spoils a message."""

import csv
import io
import os
import struct
import threading
import zipfile
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import relaxvm
from relaxvm import Error, Report, VirtualMachine, files, pipeline
from relaxvm.frontend import backend
from tests.support import assert_close, command, in_a_new_process, normal, onnx_model

W, X = normal(16, 16), normal(3, 16, seed=1)
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b\r"


def dense():
    return onnx_model("(float[n, 16] x) => (float[n, 16] y) { y = MatMul(x, w) }", w=W)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    onnx.save(dense(), folder / "model.onnx")
    onnx.save(dense(), folder / "split.onnx", save_as_external_data=True, location="bytecode.txt")
    (folder / "link").symlink_to("bytecode.txt")
    executable = relaxvm.compile(dense())
    executable.save(folder / "model.rvm")
    (folder / "report.json").write_text(VirtualMachine(executable).profile("main", X, repeat=1).json())
    np.savez(folder / "x.npz", x=X)
    np.save(folder / "x.npy", X)
    return folder


@pytest.fixture(autouse=True)
def folder(stored, monkeypatch):
    monkeypatch.chdir(stored)
    return stored


def error_of(*arguments):
    result = command(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "arguments",
    [
        "compile split.onnx -o bytecode.txt",
        "compile split.onnx -o link",
        "compile split.onnx -o other.rvm --dump .",
        "run split.onnx --inputs x.npz -o bytecode.txt",
        "profile split.onnx --inputs x.npz -o bytecode.txt",
        "verify model.rvm --reference split.onnx --dump bytecode.txt",
        "quantize split.onnx --calibration x.npz -o bytecode.txt",
        "diff model.rvm model.rvm --inputs x.npz --html x.npz",
    ],
)
def test_no_command_overwrites_its_inputs(folder, arguments):
    inputs = [folder / name for name in ("bytecode.txt", "x.npz")]
    before = [path.read_bytes() for path in inputs]
    assert "would overwrite the model or its inputs" in error_of(*arguments.split())
    assert [path.read_bytes() for path in inputs] == before


def test_no_function_overwrites_its_inputs(folder):
    for attempt in (
        lambda: relaxvm.compile("split.onnx", dump="."),
        lambda: relaxvm.verify("model.rvm", reference="split.onnx", dump="link"),
        lambda: relaxvm.verify("model.rvm", reference="split.onnx", dump="model.rvm"),
    ):
        with pytest.raises(Error, match="would overwrite"):
            attempt()
    assert (folder / "bytecode.txt").read_bytes() == W.tobytes()
    relaxvm.load("model.rvm").save("model.rvm")  # these are two operations


def test_tuning_appends_to_nothing_but_a_database(tmp_path):
    text = '{\n "calls": []\n}\n'
    (tmp_path / "report.json").write_text(text)
    for path in (tmp_path / "report.json", "bytecode.txt"):
        assert "is not a tuning database" in error_of("tune", "split.onnx", "--database", path, "--budget", 1)
    assert (tmp_path / "report.json").read_text() == text
    with piped("x.npy") as pipe:
        assert "is a pipe" in error_of("tune", "model.onnx", "--database", pipe, "--budget", 1)


def test_a_replaced_file_keeps_its_owner_and_its_acl_but_not_its_time(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    path = tmp_path / "model.rvm"
    path.touch()
    os.chown(path, 12345, 23456)
    os.utime(path, (1, 1))
    # Linux's form of `user::rw-, user:777:r--, group::---, mask::r--, other::---`.
    entries = [(1, 6, -1), (2, 4, 777), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        acl = None
        path.chmod(0o640)
    relaxvm.load("model.rvm").save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (12345, 23456, 0o640)
    assert status.st_mtime > 1
    assert acl is None or os.getxattr(path, "system.posix_acl_access") == acl


@contextmanager
def piped(name):
    """The path of a pipe that holds a file, as a shell's `<(cat name)` makes."""
    reader, writer = os.pipe()

    def feed():
        with open(name, "rb") as source, open(writer, "wb") as pipe:
            pipe.write(source.read())

    thread = threading.Thread(target=feed)
    thread.start()
    try:
        yield f"/dev/fd/{reader}"
    finally:
        thread.join()  # the files are smaller than a pipe's buffer, so this ends even if nothing was read
        os.close(reader)


@pytest.mark.parametrize(("model", "inputs"), [("model.onnx", "x.npz"), ("model.rvm", "x.npy")])
def test_a_model_and_its_inputs_may_be_pipes(model, inputs, tmp_path):
    with piped(model) as model, piped(inputs) as inputs:
        assert command("run", model, "--inputs", inputs, "-o", tmp_path / "y.npz").returncode == 0
    assert_close([np.load(tmp_path / "y.npz")["y"]], [X @ W])


def test_what_reads_a_file_twice_can_read_a_pipe(tmp_path):
    with piped("model.onnx") as model, piped("x.npz") as samples:
        assert "signal-to-noise" in command("quantize", model, "--calibration", samples, "-o", tmp_path / "q").stdout
    with piped("report.json") as report:
        assert "matmul" in command("profile", report).stdout
    with piped("report.json") as before, piped("report.json") as after:
        assert [change.lost_us for change in relaxvm.diff(before, after).changes][-1] == 0
    with piped("model.onnx") as model:
        assert [call.verdict for call in relaxvm.verify(model).calls] == ["ok"]
    with piped("model.onnx") as model:
        assert_close(backend.run_model(model, X), [X @ W])


def test_an_endless_pipe_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_PIPE_SIZE", 100)
    with piped("x.npy") as pipe, pytest.raises(Error, match="a pipe may hold only 100 bytes; save it as a file"):
        relaxvm.load(pipe)


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (3, 16",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (3, 99999999999999999999999)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (999999999, 99999999)}",
        "{'descr': '(,)f4', 'fortran_order': False, 'shape': (3, 16)}",
        "{'descr': (), 'fortran_order': False, 'shape': (3, 16)}",
        "{[]: 1}",
        "'''",
    ],
)
def test_a_bad_array_header_is_one_message(header, tmp_path):
    data = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + X.tobytes()
    (tmp_path / "bad.npy").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "bad.npz", "w") as archive:
        archive.writestr("x.npy", data)
    for path in (tmp_path / "bad.npy", tmp_path / "bad.npz"):
        assert error_of("run", "model.rvm", "--inputs", path).startswith(f"error: cannot read the arrays in '{path}'")


def test_quantize_takes_unnamed_arrays(tmp_path):
    (tmp_path / "samples").mkdir()
    np.save(tmp_path / "samples" / "first.npy", X[:1])
    np.savez(tmp_path / "rest.npz", X[1:])
    sources = "--calibration", tmp_path / "samples", "--calibration", tmp_path / "rest.npz"
    assert command("quantize", "model.onnx", *sources, "-o", tmp_path / "q.onnx").returncode == 0
    assert onnx.load(tmp_path / "q.onnx") == relaxvm.quantize(dense(), [{"x": X[:1]}, {"x": X[1:]}])


def test_a_line_break_in_a_name_stays_in_its_csv_cell():
    names = ["a\r=1+1", "b\r\n=1+1", "c\n=1+1"]
    text = Report([{"Name": name, name: "x"} for name in names], {}, {}).csv()
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [(row["Name"], row[name]) for row, name in zip(rows, names, strict=True)] == [(name, "x") for name in names]


def test_escapes_in_names_never_reach_the_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = dense()
    graph = model.graph
    graph.node[0].name = f"{ESCAPES}node"
    graph.input[0].name = graph.node[0].input[0] = f"{ESCAPES}x"
    graph.output[0].name = graph.node[0].output[0] = f"{ESCAPES}y"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"{ESCAPES}n"
    onnx.save(model, "model.onnx")
    executable = relaxvm.compile(model)
    executable.save("model.rvm")
    np.save("x.npy", X)
    np.save("wide.npy", X.T)
    np.save("zeros.npy", 0 * X)
    with pytest.raises(Error) as error:
        VirtualMachine(executable).run({})
    texts = [str(error.value), repr(executable), executable.stats(), str(executable.inputs[0])]
    for arguments in (
        "inspect model.rvm",
        "run model.rvm --inputs x.npy",
        "run model.rvm --inputs wide.npy",
        "bench model.rvm --repeat 1",
        "verify model.rvm --reference model.onnx",
        "quantize model.onnx --calibration zeros.npy -o q.onnx",
        *(f"profile model.rvm --inputs x.npy --format {view}" for view in ("table", "csv", "nodes")),
    ):
        result = command(*arguments.split())
        texts.append(result.stdout + result.stderr)
    for text in texts:
        assert "\\x1b[2J" in text
        assert text.replace("\n", "").isprintable()


def test_running_out_of_memory_is_an_error_everywhere(monkeypatch):
    def exhausted(*args, **options):
        raise MemoryError

    executable = relaxvm.load("model.rvm")
    vm = VirtualMachine(executable)
    monkeypatch.setattr("relaxvm.vm.arguments.as_arrays", exhausted)
    monkeypatch.setattr(pipeline.Recipe, "module_of", exhausted)
    monkeypatch.setattr("zlib.crc32", exhausted)
    for attempt in (
        lambda: relaxvm.compile("model.onnx"),
        lambda: relaxvm.tune("model.onnx", database="tuning.jsonl", budget=1),
        lambda: relaxvm.quantize("model.onnx", [{"x": X}]),
        lambda: relaxvm.load("model.rvm"),
        lambda: executable.save("other.rvm"),
        lambda: vm.run({"x": X}),
        lambda: vm.profile("main", X),
    ):
        with pytest.raises(Error, match="ran out of memory while"):
            attempt()


def test_llvm_is_not_started_without_room_to_work(folder):
    """It would abort the process."""
    script = """
import resource, sys, relaxvm, relaxvm.pipeline, relaxvm.contrib_byoc.onnxruntime.fallback
import relaxvm.frontend.onnx.importer
executable = relaxvm.load(sys.argv[1] + "/model.rvm")
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (10 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for attempt in (lambda: relaxvm.compile(sys.argv[1] + "/model.onnx"), lambda: relaxvm.VirtualMachine(executable)):
    try:
        attempt()
    except relaxvm.Error as error:
        print(str(error).split(";")[0])"""
    if not os.path.exists("/proc/self/statm"):
        pytest.skip("it needs Linux")
    lines = in_a_new_process("-c", script, folder).stdout.splitlines()
    assert lines == ["ran out of memory while compiling", "ran out of memory while making a VM"]
