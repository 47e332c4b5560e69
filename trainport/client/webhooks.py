"""The calls that show how webhooks stand, and what they are signed with."""

from trainport.client.base import Calls, job_path
from trainport.operations import Delivery, WebhookSecret
from trainport.resources import Page


class WebhookCalls(Calls):
    def webhook_deliveries(self, job_id: str) -> list[Delivery]:
        """One for each time that the job has ended, oldest first."""
        return list(self._pages(job_path(job_id, "webhooks"), Page[Delivery], "event_id"))

    def webhook_secret(self) -> WebhookSecret:
        return self._call("GET", "/v1/webhook-secret", WebhookSecret)

    def rotate_webhook_secret(self) -> WebhookSecret:
        """Never tried again: a second rotation would end the day of grace of the secret in use."""
        return self._connection.read("POST", "/v1/webhook-secret/rotate", WebhookSecret)
