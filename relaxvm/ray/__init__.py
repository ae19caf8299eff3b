"""relaxvm on Ray: batch prediction, and tuning on other machines."""

from importlib.util import find_spec as _find_spec

from relaxvm.errors import Error as _Error

if not _find_spec("ray"):
    raise _Error("cannot import ray; install relaxvm's extra ray (`pip install '.[ray]'`)")

from relaxvm.ray.predictor import Predictor
from relaxvm.ray.workers import Workers

__all__ = ["Predictor", "Workers"]
