"""Emit a tile program as loop nests, one for each sweep that `passes` found.

`lowering` walks the program, as `lone` for a CPU's thread or `group` for a GPU's threads. Both
write through a `sweeper`, which has the loops and the elements at their `points`, and keeps tiles
in `homes`. Reductions, products and transposes have files of their own.
"""
