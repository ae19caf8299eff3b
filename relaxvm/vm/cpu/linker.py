"""Links object code into this process."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import llvmlite.binding as llvm

from relaxvm import limits
from relaxvm.errors import Error

LLVM_LOCK = threading.RLock()  # held across a fork, so that no child inherits llvmlite's own lock while it is taken

os.register_at_fork(before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release)


class Library:
    """Linked object files. The addresses stay valid for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], symbols: Collection[str], *, is_permanent: bool = False) -> None:
        self.addresses: dict[str, int] = {}
        if not symbols:
            return
        tracker, linker = _link(objects, symbols)
        self.addresses = {symbol: tracker[symbol] for symbol in symbols}
        if is_permanent:
            tracker.detach()
            linker.detach()
        else:
            weakref.finalize(self, _unlink, tracker, linker).atexit = False  # other threads may still be in a kernel


def _link(objects: Iterable[bytes], symbols: Iterable[str]) -> tuple[Any, Any]:
    """Each library gets its own linker, because a shared one leaks about 9 KB for each library that is unloaded."""
    limits.check_headroom()
    builder = llvm.JITLibraryBuilder()
    for code in objects:
        builder.add_object_img(code)
    builder.add_current_process()  # for libc, libm and pthreads
    for symbol in symbols:
        builder.export_symbol(symbol)
    with LLVM_LOCK:
        # JITLink, since RuntimeDyld maps code and constants separately, and aborts if they land over 2 GB apart.
        linker = llvm.create_lljit_compiler(_generic_machine(), use_jit_link=True, suppress_errors=True)
        try:
            return builder.link(linker, "relaxvm"), linker
        except RuntimeError as error:
            raise Error(f"cannot link the executable's code: {error}") from None


@functools.cache
def _generic_machine() -> Any:
    """A linker generates no code, and setting up the host's own CPU for each takes longer than linking does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(reloc="pic", codemodel="small")


def _unlink(tracker: Any, linker: Any) -> None:
    """The tracker must be closed before its linker, and the garbage collector would not ensure that."""
    with LLVM_LOCK:
        tracker.close()
        linker.close()
