"""The calls for comparisons and sweeps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainport.client.base import Calls, path_of, with_body, with_key
from trainport.groups import Comparison, Sweep, SweepRequest, SweepSummary
from trainport.resources import JobStatus, Page
from trainport.spec import JobSpec, ParallelSpec

GROUPS_PAGE_SIZE = 50
FOLLOW_SECONDS = 1


class GroupCalls(Calls):
    def submit_comparison(
        self,
        job: JobSpec | Mapping[str, Any],
        variants: Sequence[ParallelSpec | Mapping[str, Any] | str] | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Comparison:
        """Time a job under each `parallel` in `variants`; by default single, dp and ddp."""
        body = {"job": job} | ({} if variants is None else {"variants": variants})
        request = with_key(with_body(body), idempotency_key)
        return self._call("POST", "/v1/comparisons", Comparison, **request)

    def comparison(self, comparison_id: str) -> Comparison:
        return self._call("GET", path_of("comparison", comparison_id), Comparison)

    def comparisons(
        self, *, status: JobStatus | None = None, owner: str | None = None
    ) -> Iterator[Comparison]:
        """The comparisons, newest first, fetched as they are consumed."""
        params = {"status": status, "owner": owner, "limit": GROUPS_PAGE_SIZE}
        return self._pages("/v1/comparisons", Page[Comparison], "id", **params)

    def wait_for_comparison(
        self, comparison_id: str, *, timeout: float | None = None
    ) -> Comparison:
        """It, once it has ended or paused. Raises `TimeoutError` after `timeout` seconds."""
        return self._wait(path_of("comparison", comparison_id), Comparison, timeout)

    def follow_comparison(self, comparison_id: str) -> Iterator[Comparison]:
        """How it stands, about every second, until it has ended or paused."""
        return self._polls(path_of("comparison", comparison_id), Comparison, FOLLOW_SECONDS)

    def cancel_comparison(self, comparison_id: str) -> Comparison:
        """Ask for all its jobs to end. Those that are running take a moment."""
        return self._call("POST", path_of("comparison", comparison_id, "cancel"), Comparison)

    def delete_comparison(self, comparison_id: str) -> None:
        """Remove an ended comparison, with its jobs."""
        self._delete(path_of("comparison", comparison_id))

    def submit_sweep(
        self, spec: SweepRequest | Mapping[str, Any], *, idempotency_key: str | None = None
    ) -> Sweep:
        """Begin a search. `spec` has at least a `job` and its `parameters`."""
        return self._call("POST", "/v1/sweeps", Sweep, **with_key(with_body(spec), idempotency_key))

    def sweep(self, sweep_id: str) -> Sweep:
        return self._call("GET", path_of("sweep", sweep_id), Sweep)

    def sweeps(
        self, *, status: JobStatus | None = None, owner: str | None = None
    ) -> Iterator[SweepSummary]:
        """The sweeps without their trials, newest first, fetched as they are consumed."""
        params = {"status": status, "owner": owner, "limit": GROUPS_PAGE_SIZE}
        return self._pages("/v1/sweeps", Page[SweepSummary], "id", **params)

    def wait_for_sweep(self, sweep_id: str, *, timeout: float | None = None) -> Sweep:
        """It, once it has ended or paused. Raises `TimeoutError` after `timeout` seconds."""
        return self._wait(path_of("sweep", sweep_id), Sweep, timeout)

    def follow_sweep(self, sweep_id: str) -> Iterator[Sweep]:
        """How it stands, about every second, until it has ended or paused."""
        return self._polls(path_of("sweep", sweep_id), Sweep, FOLLOW_SECONDS)

    def cancel_sweep(self, sweep_id: str) -> Sweep:
        """Ask for all its trials to end. Those that are running take a moment."""
        return self._call("POST", path_of("sweep", sweep_id, "cancel"), Sweep)

    def delete_sweep(self, sweep_id: str) -> None:
        """Remove an ended sweep, with its jobs, the best one too."""
        self._delete(path_of("sweep", sweep_id))
