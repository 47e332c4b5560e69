"""The command that asks a ranking model."""

from typing import Annotated

import typer

from trainport.cli.connected import connected
from trainport.cli.options import Json, flag
from trainport.cli.output import Failure, err, print_json, print_table, say
from trainport.cli.views import number
from trainport.client import Client


@connected
def recommend(
    client: Client,
    job_id: Annotated[
        str, typer.Argument(metavar="JOB", help="A job's id, or an endpoint's name.")
    ],
    users: Annotated[
        list[str] | None, flag("--user", "-u", metavar="ID", help="Whom to choose for. May repeat.")
    ] = None,
    items: Annotated[
        list[str] | None, flag("--item", metavar="ID", help="Find items like this. May repeat.")
    ] = None,
    k: Annotated[int, flag("--top", "-k", metavar="N", help="How many items for each.")] = 10,
    include_seen: Annotated[
        bool, flag("--include-seen", help="Also list the items that a user already has.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the best items for users, or similar items, by a ranking job's model."""
    if bool(users) == bool(items):
        raise Failure("Give either --user or --item.")
    found = client.recommend(
        job_id, users or None, items=items or None, k=k, exclude_seen=not include_seen
    )
    if as_json:
        print_json([each.model_dump(exclude_unset=True) for each in found])
        return
    rows = (
        [f"{asked}{' (popular)' * each.popular}", str(rank), str(listed.item), number(listed.score)]
        for asked, each in zip(users or items or (), found, strict=True)
        for rank, listed in enumerate(each.items, 1)
    )
    print_table(["USER" if users else "LIKE", "RANK", "ITEM", "SCORE"], rows)
    if any(each.popular for each in found):
        say(
            err,
            "(popular): nothing was learnt of this one, so it gets what most users like.",
            "dim",
        )
