"""What a package needs in order to add a backend; see docs/offload.md."""

from relaxvm.ir.patterns import AnyOf, Match, Pattern
from relaxvm.partition.backend import Backend, Found, Rule

__all__ = ["AnyOf", "Backend", "Found", "Match", "Pattern", "Rule"]
