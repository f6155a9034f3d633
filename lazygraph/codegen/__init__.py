"""From formulas and tile programs to source code.

formula -> schedules -> tiling -> products -> placement -> layout -> lower -> llvm/ or opencl/
"""
