"""The module paths that pickles of compiled functions and modules name. The code is in `firesteel.api`."""
