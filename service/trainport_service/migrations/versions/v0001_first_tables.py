"""The first tables."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TIME = sa.DateTime(timezone=True)


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _optional(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name, kind in types.items()]


def _table(name: str, key: list[str], *parts: Any) -> sa.Table:
    return op.create_table(name, *parts, sa.PrimaryKeyConstraint(*key, name=f"pk_{name}"))


def _refers(name: str, columns: list[str], targets: list[str], **options: Any) -> sa.Constraint:
    return sa.ForeignKeyConstraint(
        columns, targets, name=name, deferrable=True, initially="DEFERRED", **options
    )


def _table_of_a_job(name: str, key: list[str], *parts: Any) -> None:
    owned = _refers(f"fk_{name}_jobs", ["job_id"], ["jobs.id"], ondelete="CASCADE")
    _table(name, key, *_required(job_id=sa.String), *parts, owned)


def _index_where(name: str, table: str, columns: list[str], condition: str) -> None:
    where = sa.text(condition)
    op.create_index(name, table, columns, sqlite_where=where, postgresql_where=where)


def upgrade() -> None:
    installation = _table("installation", ["id"], *_required(id=sa.String))
    op.bulk_insert(installation, [{"id": secrets.token_hex(4)}])
    _create_jobs()
    _create_cluster()
    _create_results()
    _create_uploads()
    _create_groups()
    _create_keys()
    _create_webhooks()


def _create_jobs() -> None:
    _table(
        "jobs",
        ["id"],
        *_required(id=sa.String, owner=sa.String, by_admin=sa.Boolean, alone=sa.Boolean),
        *_required(submitted_spec=sa.Text, spec=sa.Text, status=sa.String, desired=sa.String),
        *_required(lane=sa.String, folders=sa.Text, niceness=sa.Integer, reserving=sa.Boolean),
        *_required(may_shrink=sa.Boolean, unchecked=sa.Boolean, attempt=sa.Integer),
        *_required(checkpoint_attempt=sa.Integer, weights_attempt=sa.Integer),
        *_required(most_ranks=sa.Integer, faults=sa.Integer, faults_since_checkpoint=sa.Integer),
        *_required(seconds_used=sa.Double, last_event_id=sa.BigInteger, last_log_id=sa.BigInteger),
        *_required(progress=sa.Text, losses=sa.Text, warnings=sa.Text, created_at=TIME),
        *_optional(group_id=sa.String, stop_after_epoch=sa.Integer, idempotency_key=sa.String),
        *_optional(last_resume=sa.Text, status_reason=sa.String, error=sa.Text, retry_at=TIME),
        *_optional(best=sa.Text, checkpoint=sa.Text, check=sa.Text, started_at=TIME),
        *_optional(finished_at=TIME),
        sa.CheckConstraint(
            "(finished_at IS NOT NULL) = (status IN ('succeeded', 'failed', 'cancelled'))",
            name="ck_jobs_finished_when_ended",
        ),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'paused', 'succeeded', 'failed', 'cancelled')",
            name="ck_jobs_status",
        ),
        sa.UniqueConstraint("owner", "idempotency_key", name="uq_jobs_owner_idempotency_key"),
    )
    op.create_index("ix_jobs_group", "jobs", ["group_id", "id"])
    op.create_index("ix_jobs_owner", "jobs", ["owner", "id"])
    op.create_index("ix_jobs_owner_status", "jobs", ["owner", "status", "id"])
    op.create_index("ix_jobs_position", "jobs", ["owner", "status", "niceness", "id"])
    op.create_index("ix_jobs_queue", "jobs", ["status", "lane", "niceness", "id", "retry_at"])
    _index_where("ix_jobs_reserving", "jobs", ["id"], "reserving")
    _index_where("ix_jobs_retry", "jobs", ["retry_at"], "retry_at IS NOT NULL")
    op.create_index("ix_jobs_status", "jobs", ["status", "id"])
    _index_where("ix_jobs_unchecked", "jobs", ["id"], "unchecked")
    _table_of_a_job("tags", ["tag", "job_id"], *_required(tag=sa.String))
    op.create_index("ix_tags_job", "tags", ["job_id"])


def _create_cluster() -> None:
    _table(
        "workers",
        ["id"],
        *_required(id=sa.String, name=sa.String, offer=sa.Text, sees=sa.Text, online=sa.Boolean),
        *_required(leaving=sa.Boolean, drained=sa.Boolean, last_seen_at=TIME),
        *_optional(key_id=sa.String),
        sa.UniqueConstraint("name", name="uq_workers_name"),
    )
    op.create_index("ix_workers_online", "workers", ["online"])
    _table_of_a_job(
        "attempts",
        ["job_id", "number"],
        *_required(number=sa.Integer, placement=sa.Text, started_at=TIME),
        *_optional(finished_at=TIME, end_reason=sa.String, error=sa.Text),
    )
    op.create_index("ix_attempts_end_reason", "attempts", ["end_reason"])
    _table(
        "assignments",
        ["id"],
        *_required(id=sa.String, job_id=sa.String, attempt=sa.Integer, worker_id=sa.String),
        *_required(devices=sa.Text, node=sa.Integer, state=sa.Text, reports_taken=sa.BigInteger),
        *_required(log_bytes=sa.BigInteger, exited=sa.Boolean),
        *_optional(ending=sa.Text, finished_at=TIME),
        _refers(
            "fk_assignments_attempts",
            ["job_id", "attempt"],
            ["attempts.job_id", "attempts.number"],
            ondelete="CASCADE",
        ),
        _refers("fk_assignments_workers", ["worker_id"], ["workers.id"]),
    )
    op.create_index("ix_assignments_attempt", "assignments", ["job_id", "attempt"])
    op.create_index("ix_assignments_open", "assignments", ["finished_at", "worker_id"])
    op.create_index("ix_assignments_worker", "assignments", ["worker_id", "finished_at"])


def _create_results() -> None:
    _table_of_a_job(
        "artifacts",
        ["job_id", "name"],
        *_required(file_id=sa.String, sha256=sa.String, size_bytes=sa.BigInteger, created_at=TIME),
        *_required(name=sa.String),
    )
    op.create_index("ix_artifacts_file", "artifacts", ["file_id"])
    _table_of_a_job(
        "checkpoints",
        ["job_id", "step"],
        *_required(file_id=sa.String, sha256=sa.String, size_bytes=sa.BigInteger, created_at=TIME),
        *_required(step=sa.BigInteger, epoch=sa.BigInteger),
    )
    _table_of_a_job(
        "epochs",
        ["job_id", "epoch"],
        *_required(epoch=sa.BigInteger, record=sa.Text),
        *_optional(loss=sa.Double, val_loss=sa.Double),
    )
    op.create_index("ix_epochs_best", "epochs", ["job_id", "val_loss", "epoch"])
    _table_of_a_job(
        "events",
        ["job_id", "id"],
        *_required(id=sa.BigInteger, type=sa.String, attempt=sa.Integer, created_at=TIME),
        *_required(data=sa.Text),
    )
    _table_of_a_job(
        "inherited",
        ["job_id", "name"],
        *_required(file_id=sa.String, sha256=sa.String, size_bytes=sa.BigInteger, created_at=TIME),
        *_required(name=sa.String),
    )
    op.create_index("ix_inherited_file", "inherited", ["file_id"])
    _table_of_a_job(
        "logs", ["job_id", "id"], *_required(id=sa.BigInteger, rank=sa.Integer, text=sa.String)
    )


def _create_uploads() -> None:
    _table(
        "datasets",
        ["id"],
        *_required(id=sa.String, owner=sa.String, name=sa.String, created_at=TIME),
        *_required(status=sa.String, facts=sa.Text, file_ids=sa.Text),
        *_optional(error=sa.Text, path=sa.String, stamp=sa.String, manifest=sa.Text),
    )
    _table(
        "files",
        ["id"],
        *_required(id=sa.String, owner=sa.String, name=sa.String, created_at=TIME),
        *_required(file_id=sa.String, sha256=sa.String, size_bytes=sa.BigInteger),
    )
    _table_of_a_job("inputs", ["input_id", "job_id"], *_required(input_id=sa.String))
    op.create_index("ix_inputs_job", "inputs", ["job_id"])


def _create_groups() -> None:
    _table(
        "job_groups",
        ["id"],
        *_required(id=sa.String, kind=sa.String, owner=sa.String, request_sha256=sa.String),
        *_required(job=sa.Text, plan=sa.Text, status=sa.String, cancelling=sa.Boolean),
        *_required(created_at=TIME),
        *_optional(idempotency_key=sa.String, status_reason=sa.String, recommendation=sa.String),
        *_optional(finished_at=TIME),
        sa.UniqueConstraint(
            "owner", "kind", "idempotency_key", name="uq_job_groups_owner_kind_idempotency_key"
        ),
    )
    op.create_index("ix_job_groups_kind", "job_groups", ["kind", "id"])
    op.create_index("ix_job_groups_status", "job_groups", ["kind", "status", "id"])
    _table(
        "members",
        ["group_id", "job_id"],
        *_required(group_id=sa.String, job_id=sa.String, number=sa.Integer, setting=sa.Text),
        *_required(status=sa.String, epochs=sa.Integer, epochs_in_full=sa.Integer),
        *_required(rung_values=sa.Text, figures=sa.Text),
        *_optional(status_reason=sa.String, value=sa.Double, best_epoch=sa.Integer),
        *_optional(measurement=sa.Text),
        _refers("fk_members_job_groups", ["group_id"], ["job_groups.id"], ondelete="CASCADE"),
    )


def _create_keys() -> None:
    _table(
        "keys",
        ["id"],
        *_required(id=sa.String, sha256=sa.String, owner=sa.String, role=sa.String),
        *_required(allow_code=sa.Boolean, created_at=TIME),
        *_optional(max_devices=sa.Integer, revoked_at=TIME),
        sa.UniqueConstraint("sha256", name="uq_keys_sha256"),
    )


def _create_webhooks() -> None:
    _table(
        "webhook_secrets",
        ["owner"],
        *_required(owner=sa.String, secret=sa.String),
        *_optional(previous=sa.String, previous_until=TIME),
    )
    _table_of_a_job(
        "deliveries",
        ["id"],
        *_required(id=sa.String, event_id=sa.BigInteger, owner=sa.String, url=sa.String),
        *_required(target=sa.String, body=sa.String, status=sa.String, tries=sa.Integer),
        *_required(created_at=TIME),
        *_optional(last_error=sa.String, next_try_at=TIME, finished_at=TIME),
    )
    op.create_index("ix_deliveries_due", "deliveries", ["status", "next_try_at"])
    op.create_index("ix_deliveries_job", "deliveries", ["job_id", "event_id"])
