"""Reference counts for the pages of a paged KV cache."""

import heapq

NULL_PAGE = 0  # Never allocated. Padding rows and unused entries of block tables point to it.


class BlockAllocator:
    """Allocates the lowest free page first, so that the pool can shrink from its end."""

    def __init__(self) -> None:
        self.reference_counts = [1]
        self._free_pages: list[int] = []

    @property
    def page_count(self) -> int:
        return len(self.reference_counts)

    @property
    def free_page_count(self) -> int:
        return len(self._free_pages)

    @property
    def min_page_count(self) -> int:
        """The smallest pool that contains every page in use."""
        return 1 + max(page for page, count in enumerate(self.reference_counts) if count)

    def resize(self, page_count: int) -> None:
        assert page_count >= self.min_page_count
        self.reference_counts = self.reference_counts[:page_count] + [0] * (page_count - self.page_count)
        self._free_pages = [page for page, count in enumerate(self.reference_counts) if not count]

    def allocate_page(self) -> int:
        page = heapq.heappop(self._free_pages)
        self.reference_counts[page] = 1
        return page

    def share_page(self, page: int) -> int:
        self.reference_counts[page] += 1
        return page

    def release_page(self, page: int) -> None:
        self.reference_counts[page] -= 1
        if not self.reference_counts[page]:
            heapq.heappush(self._free_pages, page)

    def is_shared(self, page: int) -> bool:
        return self.reference_counts[page] > 1
