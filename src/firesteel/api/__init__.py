"""The public functions, and the loop that finds, compiles and runs the segments of a call."""
