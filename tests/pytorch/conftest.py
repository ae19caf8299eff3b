"""PyTorch is large, so these tests are collected only where it is installed: `make test-pytorch` sees to that."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("torch") and find_spec("onnxscript") else ["*.py"]
