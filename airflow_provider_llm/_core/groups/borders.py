"""Where a group is cut into requests. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate


def parts(sizes: Sequence[int], ranks: Sequence[int], room: int) -> Iterator[range]:
    """A stretch that does not fit is cut before its item of highest rank, and so on. Each item fits alone.

    Ranks are hashes of the items, so a border depends only on what lies near it, and not on how the group grew.
    """
    ends, stretches = list(accumulate(sizes, initial=0)), [range(len(sizes))]
    while stretches:
        stretch = stretches.pop()
        if ends[stretch.stop] - ends[stretch.start] <= room:
            yield stretch
            continue
        inner = ranks[stretch.start + 1 : stretch.stop]
        border = stretch.start + 1 + inner.index(highest := max(inner))
        if inner.count(highest) > 1:  # equal rows, which would otherwise be cut off one by one
            equal = [place for place in range(border, stretch.stop) if ranks[place] == highest]
            border = equal[len(equal) // 2]
        stretches += range(border, stretch.stop), range(stretch.start, border)
