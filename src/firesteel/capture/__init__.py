"""Capture: run a call in the interpreter, and turn what it reads, computes and writes into segments."""
