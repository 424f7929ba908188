"""The CPU back end: fused loops become explicit vector LLVM IR, compiled and run in this process."""
