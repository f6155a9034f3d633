"""From the formula of a fused graph kernel to a tile program: formula -> schedules -> tiling."""
