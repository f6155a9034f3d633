"""What the compiler knows about a processor, and the tile sizes that suit it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int


class ChunkTile(NamedTuple):
    """That of the delta rule in chunks."""

    tokens: int
    columns: int


class FrameTiles(NamedTuple):
    """Those of the frame-wise delta rule."""

    rows: int  # of a summary, in one task
    tokens: int  # that a summary takes at a time
    state_columns: int  # in one task of the scan
    depth: int
    outputs: int  # tokens in one task of the last phase
    columns: int


class SortTiles(NamedTuple):
    """Those of a sorting network."""

    lanes: int  # of a vector
    together: int  # groups of vectors that a task takes at once
    chunk: int  # bytes of a row, that one task sorts
    riffles: bool = False  # any shuffle of two vectors costs no more than an exchange of lanes


class MergeTiles(NamedTuple):
    """Those of a merge sort."""

    block: int  # words that a network sorts, before any merge
    piece: int  # words of a merge that are found by one search
    probes: int  # places that a search tries at a time
    together: int  # pieces of one task


@dataclass(frozen=True)
class Tiles:
    """Tile sizes, in elements. A name that ends in `half` is for operands of 16 bits."""

    map: int  # of one task of an elementwise or reducing kernel
    matvec: int  # of the matrix, in one task of its product with a vector
    tasks: int  # a count below which tiles are made smaller
    matmul: ProductTile
    matmul_half: ProductTile
    attention: AttentionTile
    attention_half: AttentionTile
    attention_tasks: int  # the keys are split until there are about this many tasks
    delta_columns: int  # of the delta rule's state, in one task
    delta_step_columns: int = 0  # if more, for one token: whole rows of the state make one stream
    matmul_bytes: ProductTile = ProductTile(0, 0, 0)  # of a quantised weight, if it has panels
    matmul_wide: ProductTile | None = None  # for a large right operand that lies in rows
    deeper: int = 1  # a group's product tile may be so many times as deep, if it is narrow
    attention_single: AttentionTile | None = None  # in float32, for heads of up to 128
    attention_wide: AttentionTile | None = None  # in halves, for heads of 129 to 256
    attention_narrow: AttentionTile | None = None  # for wider heads still, or few queries
    frames: FrameTiles | None = None  # in halves, if they are not a product's
    delta_chunk: ChunkTile = ChunkTile(0, 0)  # with no tokens, it is the plain recurrence
    band: int = 64  # columns side by side, in a task that reduces across rows
    across: int = 0  # the most columns of such a task, if it gains by many
    teams: int = 1  # that share a prologue, in a work-group of a persistent kernel
    scan: int = 256  # elements that a task's running total takes at once
    sort: SortTiles = SortTiles(lanes=1, together=128, chunk=16 << 10)
    merge: MergeTiles | None = None  # if given, sorts merge, and do not pass over whole rows
    ordered_rows: int = 64  # a scatter of more rows sorts them, instead of taking them in turn

    def attention_blocks(self, itemsize: int, queries: int, head: int) -> AttentionTile:
        if itemsize == 4 and self.attention_single and queries > 16 and head <= 128:
            return self.attention_single
        if itemsize > 2:
            return self.attention
        if queries <= 32 or head > 256:
            return self.attention_narrow or self.attention_half
        return self.attention_wide if self.attention_wide and head > 128 else self.attention_half


CPU_TILES = Tiles(
    map=8192,
    matvec=32768,
    tasks=4,
    matmul=ProductTile(192, 64, 1024),
    matmul_half=ProductTile(192, 64, 4096),
    attention=AttentionTile(192, 96),
    attention_half=AttentionTile(192, 96),
    attention_tasks=16,
    delta_columns=64,
    matmul_wide=ProductTile(384, 128, 1024),
    delta_step_columns=256,
    matmul_bytes=ProductTile(258, 32, 4096),
    across=1024,
    scan=64,
    sort=SortTiles(lanes=16, together=1, chunk=256 << 10, riffles=True),
    ordered_rows=1 << 48,
)
GPU_TILES = Tiles(
    map=1024,
    matvec=8192,
    tasks=128,
    matmul=ProductTile(64, 64, 16),
    matmul_half=ProductTile(64, 64, 16),
    attention=AttentionTile(8, 16),
    attention_half=AttentionTile(8, 16),
    attention_tasks=32,
    delta_columns=8,
)
TENSOR_CORE_TILES = replace(
    GPU_TILES,
    matmul_half=ProductTile(128, 128, 32),
    attention_half=AttentionTile(32, 16),
    attention_tasks=64,
    delta_columns=4,
)
HOPPER_TILES = replace(
    TENSOR_CORE_TILES,
    matmul=ProductTile(64, 64, 32),
    matmul_half=ProductTile(128, 256, 64),
    deeper=4,
    attention_half=AttentionTile(128, 128),
    attention_single=AttentionTile(32, 64),
    attention_wide=AttentionTile(128, 64),
    attention_narrow=AttentionTile(64, 32),
    delta_chunk=ChunkTile(64, 64),
    teams=4,
    merge=MergeTiles(block=1024, piece=512, probes=32, together=4),
    frames=FrameTiles(rows=128, tokens=32, state_columns=32, depth=128, outputs=64, columns=128),
)


class RegisterBlock(NamedTuple):
    """The part of a product's result that one thread's registers hold."""

    rows: int
    vectors: int  # in each row


@dataclass(frozen=True)
class Target:
    tiles: Tiles
    threads: int  # that share a task: 1 on a CPU, else the usual size of a work-group
    vector: int  # 32-bit lanes in a vector register, or in the widest load
    block: RegisterBlock
    alignment: int  # in bytes; kernels gain nothing from knowing of more
    byte_rows: int = 0  # of a product of bytes: that registers hold, or the most that a group takes
    local_bytes: int = 0  # of memory that a work-group shares
    processors: int = 0  # that each run some work-groups at a time
    shuffles: bool = False  # threads of a warp can exchange registers
    mma: bool = False  # half-precision `dot` runs on matrix fragments
    warpgroups: bool = False  # or, if it is tall, on four warps at once, straight from local memory

    @property
    def panel(self) -> int:
        """How many columns of a packed weight lie side by side."""
        return self.vector * self.block.vectors if self.threads == 1 else 1

    @property
    def least_turned(self) -> int:
        """The shortest side of a matrix that is transposed by squares, and not by strided loads."""
        return min(self.vector, 5)

    @property
    def quantized_panel(self) -> int:
        """The same for a quantised one, whose products keep both integer and float totals."""
        return min(self.panel, self.tiles.matmul_bytes.columns or 1)
