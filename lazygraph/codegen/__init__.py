"""From formulas and tile programs to source code.

formula -> schedules -> tile program -> products -> placement -> layout -> lower -> llvm/, opencl/
"""
