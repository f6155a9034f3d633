"""From the formula of a fused graph kernel to a tile program.

`merging` simplifies a `formula`, `schedules` chooses its `division` among tasks and at `seams`, and
`tiling` writes that in the tile language, with `decoding` and `rounding` for quantised operands.
`join` makes one program of a producer and a consumer.
"""
