"""From formulas and tile programs to source code.

fused/          writes a fused graph kernel as a tile program, which a user's kernel is already
lower.py        the driver, from any tile program to source:
  passes/         decides how its products run, which tiles are kept, and in what layouts
  sweeps/         writes the loop nests that follow from those decisions, as calls to an emitter
emitter.py      what a back end supplies, with `group_emitter` for a GPU's threads
arithmetic.py   NumPy's operations in those terms, with `transcendental` for the real functions
llvm/, opencl/  the back ends
"""
