"""The Python client: a method for each thing that the HTTP API does."""

from trainport.client.cluster import ClusterCalls
from trainport.client.data import DataCalls
from trainport.client.endpoints import EndpointCalls
from trainport.client.groups import GroupCalls
from trainport.client.jobs import JobCalls
from trainport.client.reports import ReportCalls
from trainport.client.results import ResultCalls
from trainport.client.tracking import TrackingCalls
from trainport.client.webhooks import WebhookCalls

__all__ = ["Client"]


class Client(
    TrackingCalls,
    JobCalls,
    GroupCalls,
    DataCalls,
    ResultCalls,
    ReportCalls,
    EndpointCalls,
    WebhookCalls,
    ClusterCalls,
):
    """A connection to a Trainport service, at `url`, else `TRAINPORT_URL`, else the default.

    It calls with `api_key`, else `TRAINPORT_API_KEY`, else none.

    A reply may take `timeout` seconds. A call that fails on the way is tried again for
    `retry_seconds`; `wait`, `stream` and `follow_logs` outlast an absence of `reconnect_seconds`.
    An address at which nothing has ever answered fails at once.
    """
