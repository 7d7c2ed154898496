"""Which sample comes at which step. Pure numpy, with no I/O."""
