"""The CPU back end: LLVM IR with explicit vectors, and machine code from llvmlite."""
