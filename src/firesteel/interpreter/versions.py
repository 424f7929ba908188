"""Which Pythons the interpreter can run in."""

import sys
import sysconfig

VERSION = sys.version_info[:2]
# Without the GIL, objects are laid out differently, and another thread can change them while guards read them.
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
SUPPORTED = sys.implementation.name == "cpython" and (3, 11) <= VERSION <= (3, 15) and not FREE_THREADED
WHY_UNSUPPORTED = (
    "this release needs CPython 3.11 to 3.15 with the GIL, and this is "
    f"{'free-threaded ' * FREE_THREADED}{sys.implementation.name} {VERSION[0]}.{VERSION[1]}"
)
