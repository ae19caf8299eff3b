"""What some tests need beyond the `dev` extra. Without it they skip, but under RELAXVM_TEST_REQUIRE_ALL they fail."""

import os
import platform
import shutil
from importlib import metadata
from pathlib import Path

import pytest

from relaxvm import Error
from relaxvm.contrib_byoc.dnnl import binding
from relaxvm.vm.cuda import driver

_load_library = driver.load_library  # the doubles replace it


def _missing(reason):
    (pytest.fail if os.environ.get("RELAXVM_TEST_REQUIRE_ALL") else pytest.skip)(reason)


def _needs(what, load):
    try:
        load()
    except Error as error:
        _missing(f"needs {what}, which `make dev-libraries` installs ({error})")


def cuda():
    _needs("NVRTC, cuBLASLt and cuDNN", lambda: (driver.import_optional("cuda.bindings"), _load_library("cudnn")))


def onednn():
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        return _needs("oneDNN", binding.library)
    try:
        binding.library()
    except Error:
        pytest.skip("needs a system oneDNN 3, because Intel's wheel is for x86-64 Linux")


def compilers():
    if not (shutil.which("gcc") and shutil.which("g++")):
        _missing("needs gcc and g++")


def arm_python():
    """The command that runs Python for AArch64."""
    root = Path(__file__).parents[1] / "build" / "aarch64"
    if not (shutil.which("qemu-aarch64") and (root / ".ready").exists()):
        _missing("needs qemu-user, and the Python that `make arm-python` unpacks")
    return ["qemu-aarch64", "-L", str(root), str(root / "usr" / "bin" / "python3")]


def arm_compiler():
    """The command that runs a program which it has built."""
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        _missing("needs qemu-user, and gcc for AArch64 with its libc")
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def chromium():
    """The browser's path."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        _missing("needs Chromium on the PATH")
    return path


def include_folders(*headers):
    """Where the installed wheels keep these headers."""
    files = [file for distribution in metadata.distributions() for file in distribution.files or ()]
    folders = []
    for header in headers:
        paths = [str(file.locate()) for file in files if str(file).endswith(f"/include/{header}")]
        if not paths:
            _missing(f"needs the header {header}, which `make dev-libraries` installs")
        folders.append(paths[0].removesuffix(header))
    return folders
