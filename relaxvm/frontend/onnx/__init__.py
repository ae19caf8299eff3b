"""Reads ONNX. `importer` is the way in; this imports nothing, since a start from the cache needs only `fingerprint`."""
