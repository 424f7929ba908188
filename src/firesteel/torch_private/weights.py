"""What tells that a tensor is a module's weight, and that it has been written to."""

import operator

BUFFERS = "_buffers"
"""The attribute of a module that holds its buffers."""

version_of = operator.attrgetter("_version")
