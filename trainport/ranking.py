"""Recommendations: what is asked of a ranking model, and what it answers."""

from typing import Annotated

from pydantic import ConfigDict, Field, StrictFloat, StrictInt

from trainport.refusal import Refusal
from trainport.resources import Page, Resource
from trainport.spec import Strict

METRIC_DEPTH = 10
MAX_VALIDATED_USERS = 20_000
"""Of more, a seeded sample is validated. Each of them is still ranked against all items."""
LOG_PREFIX = "log."
"""Of the tensors in a model's file that hold the users' histories."""

MAX_ASKED = 10_000
MAX_K = 1000
MAX_RECOMMENDATIONS = 200_000

Id = int | float | str
_AskedId = StrictInt | StrictFloat | Annotated[str, Field(max_length=1000)]
_AskedIds = Annotated[list[_AskedId], Field(min_length=1, max_length=MAX_ASKED)]


class RecommendRequest(Strict):
    """Give `users` or `items`. Their number times `k` is at most 200,000."""

    users: _AskedIds | None = None
    """The users to choose items for, as the training's table has them."""
    items: _AskedIds | None = None
    """In place of `users`: the items to find similar ones for."""
    k: Annotated[int, Field(ge=1, le=MAX_K)] = 10
    """How many items to list for each. Where fewer are left, the list is shorter."""
    exclude_seen: bool = True
    """For `users`: leave out the items that the training's table has for that user."""

    def check(self) -> None:
        if (self.users is None) == (self.items is None):
            raise Refusal("users", "Give either `users`, or `items` to find similar ones.")
        if (asked := len(self.users or self.items or ())) * self.k > MAX_RECOMMENDATIONS:
            raise Refusal(
                "k",
                f"{asked:,} lists of {self.k:,} are more than {MAX_RECOMMENDATIONS:,} items. Ask "
                f"for {MAX_RECOMMENDATIONS // self.k:,} at a time, or lower this.",
            )


class ScoredItem(Resource):
    """A recommended item."""

    item: Id
    """Its id: a number if the training's column was of numbers."""
    score: float
    """Higher is better, within one list. For similar items it is a cosine, and for popular ones the
    share of all users who liked the item."""


class Recommendation(Resource):
    """The items for one user, or those that are like one item."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=False)

    user: Id | None = None
    """The user, as it was sent. Absent for `items`."""
    item: Id | None = None
    """The item, as it was sent. Absent for `users`."""
    popular: bool
    """True if nothing was learnt of this user or item, so these are the most popular items."""
    items: list[ScoredItem]
    """The best first."""


class EndpointRecommendations(Page[Recommendation]):
    """An endpoint's recommendations."""

    version: int
    """The version that gave them."""
