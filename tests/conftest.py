import os

import pytest

from relaxvm.vm import memory
from tests.support import fenced_bytes

os.environ["RELAXVM_VERIFY"] = "1"


@pytest.fixture(autouse=True)
def hostile_memory(monkeypatch):
    """Every buffer starts as NaNs, and reading or writing past its end kills the process."""
    monkeypatch.setattr(memory, "aligned_bytes", fenced_bytes)
