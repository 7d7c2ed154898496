"""Memory for the rivals' batches, as a careful user would provide it: page-aligned and used again.

On AMD processors, a copy can be three times slower if its target lies 16 bytes past its source's place in a
page, and a large `np.empty` starts 16 bytes into a page. Fresh memory also costs a fault for each page.
"""

import mmap
import weakref
from collections import defaultdict

import numpy as np

_free: defaultdict[int, list[np.ndarray]] = defaultdict(list)


def lend(size: int) -> np.ndarray:
    """Bytes that start a page. They are lent again once the array and all of its views are gone."""
    free = _free[size]
    block = free.pop() if free else np.empty(size + mmap.PAGESIZE, np.uint8)
    # Through a memoryview, since numpy would otherwise make `block` the base of the array's views.
    array = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % mmap.PAGESIZE)
    weakref.finalize(array, free.append, block)
    return array
