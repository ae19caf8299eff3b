"""Speed and accuracy beside ONNX Runtime. Run `python -m benchmarks`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its uploader would run during the measurements
