"""The words that describe a span in `BatchLists.spans`. All are 0 in a span that is padding."""

import triton.language as tl

FIRST_ROW = tl.constexpr(0)
COUNT = tl.constexpr(1)
POSITION = tl.constexpr(2)
DRAFTS = tl.constexpr(3)
CHECKPOINTS = tl.constexpr(4)  # Where they start in `BatchLists.tables`.
CHECKPOINT_COUNT = tl.constexpr(5)
PAIR_START = tl.constexpr(6)
UNPOOLED = tl.constexpr(7)
WORDS = tl.constexpr(8)
