"""Plain Python versions of what CPython does in C, run as interpreted frames.

A twin may be stopped at any instruction and finished under another host, or be called natively. So it keeps its state
in locals and instance dicts, treats its globals as constants, and calls no user code inside an `except` block.
"""
