"""Functions that users register by name, and that `ir.call_packed` calls."""
