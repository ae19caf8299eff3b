"""A real library, with the functions that need a GPU replaced."""

from relaxvm.contrib_byoc.binding import bind
from tests.doubles.driver import as_c_function


class PartlyReal:
    def __init__(self, double, library, prototypes):
        self.double, self.real = double, bind(library, prototypes)
        for name, (_, *parameters) in prototypes.items():
            # Replacements are C functions too, so the production code's arguments go through ctypes as ever.
            replacement = getattr(self, name, None)
            setattr(self, name, as_c_function(double, replacement, parameters) if replacement else library[name])
