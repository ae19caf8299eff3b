"""The `relaxvm` command, on the doubles."""

import tempfile

from relaxvm.cli import main
from tests import doubles

with tempfile.TemporaryDirectory() as folder:
    doubles.install(folder)
    main()
