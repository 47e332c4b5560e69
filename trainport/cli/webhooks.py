"""The commands for a job's webhook and its secret."""

import typer

from trainport.cli.connected import connected
from trainport.cli.options import JobId, Json
from trainport.cli.output import err, print_json, print_table, say
from trainport.cli.views import ago
from trainport.client import Client

webhooks = typer.Typer(no_args_is_help=True, help="Show webhooks' deliveries and their secret.")


@webhooks.command()
@connected
def deliveries(client: Client, job_id: JobId, as_json: Json = False) -> None:
    """List the calls to a job's webhook, one for each time that it has ended."""
    found = client.webhook_deliveries(job_id)
    if as_json:
        print_json(found)
    elif found:
        rows = [
            [each.id, ago(each.created_at), each.status, str(each.tries), each.last_error or ""]
            for each in found
        ]
        print_table(["ID", "ENDED", "STATUS", "TRIES", "ERROR"], rows, wrap=["ERROR"])
    else:
        say(err, "No deliveries. The job has no `webhook`, or has not ended.")


@webhooks.command()
@connected
def secret(client: Client, as_json: Json = False) -> None:
    """Print the secret that your jobs' webhooks are signed with."""
    found = client.webhook_secret()
    print_json(found) if as_json else print(found.secret)


@webhooks.command()
@connected
def rotate(client: Client, as_json: Json = False) -> None:
    """Replace that secret, and print the new one. For a day, calls are signed with both."""
    found = client.rotate_webhook_secret()
    print_json(found) if as_json else print(found.secret)
