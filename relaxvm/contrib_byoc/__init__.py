"""A folder for each library. Its runtime imports only the VM, so that a saved executable needs no compiler."""
