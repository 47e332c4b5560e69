"""Cuts what a query found to a page."""

from collections.abc import Sequence

from trainport.resources import Item, Page


def page(items: Sequence[Item], limit: int) -> Page[Item]:
    """The query must have asked for one item more than `limit`."""
    return Page(data=list(items[:limit]), has_more=len(items) > limit)
