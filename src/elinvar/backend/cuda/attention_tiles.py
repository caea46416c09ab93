"""The tunable sizes of attention. They decide the bits, so none depends on the batch."""

from typing import NamedTuple

from elinvar.backend.base import CacheShape
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.cache import page_of


class Tile(NamedTuple):
    rows: int
    """Tokens by the query heads of one KV head. Hopper's widest instruction needs 64."""
    keys: int
    """Positions in one turn of the loop: whole blocks."""
    values: int
    """The dimensions of a value that one program sums. It holds two sums of `[rows, values]` in
    registers, so a larger head takes several programs, each of which works out all the scores."""
    warps: int
    stages: int
    programs: int
    """As many as an H100 or an A100 holds at once. A smaller batch is spread over that many."""
    split: int = 256
    """Positions in a split, in whole turns. One stream's step waits for a whole split."""
    long_split: int = 1024
    """The same from position `4 * long_split` on, where joining short ones would cost more."""


# By the cache's type, and the size of a value as stored. Larger tiles spill registers.
_HOPPER = {
    ("f16", 32): Tile(64, 64, 32, 4, 3, 264),
    ("f16", 64): Tile(64, 64, 64, 4, 3, 264),
    ("f16", 128): Tile(64, 64, 128, 4, 3, 264),
    ("f16", 256): Tile(64, 32, 128, 4, 3, 264),
    ("f16", 512): Tile(64, 32, 128, 4, 3, 132),
    ("int8", 32): Tile(64, 64, 32, 4, 3, 264),
    ("int8", 64): Tile(64, 64, 64, 4, 3, 264),
    ("int8", 128): Tile(64, 32, 128, 4, 3, 264),
    ("int8", 256): Tile(64, 32, 128, 4, 3, 264),
    ("int8", 512): Tile(64, 32, 128, 4, 3, 132),
}
# For all other chips. These hold the queries in registers too.
_AMPERE = _HOPPER | {
    ("f16", 128): Tile(64, 32, 128, 4, 3, 216),
    ("f16", 256): Tile(32, 64, 256, 8, 2, 108),
    ("f16", 512): Tile(32, 32, 256, 8, 2, 108),
    ("int8", 64): Tile(64, 32, 64, 4, 3, 216),
    ("int8", 128): Tile(32, 64, 128, 8, 3, 108),
    ("int8", 256): Tile(32, 32, 256, 8, 3, 108),
    ("int8", 512): Tile(32, 32, 256, 8, 2, 108),
}
TILES = _HOPPER if launching.IS_HOPPER else _AMPERE

SCRATCH_BYTES = 48 << 20
"""For the parts of spans that are spread. It and `MOST_PARTS` change no bits."""
MOST_PARTS = 8192


def choose_tile(shape: CacheShape, window: int) -> Tile:
    tile = TILES[shape.dtype, page_of(shape).value_dims]
    # A window has few splits wherever it lies.
    return tile._replace(long_split=tile.split) if window else tile
