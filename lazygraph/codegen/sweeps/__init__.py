"""Emit a tile program as loop nests, one for each sweep that `passes` found."""
