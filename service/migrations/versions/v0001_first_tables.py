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


def upgrade() -> None:
    installation = _table("installation", ["id"], *_required(id=sa.String))
    op.bulk_insert(installation, [{"id": secrets.token_hex(4)}])
    _create_jobs()
    _create_placements()
    _create_results()
    _create_uploads()


def _create_jobs() -> None:
    _table(
        "jobs",
        ["id"],
        *_required(id=sa.String, owner=sa.String, status=sa.String, desired=sa.String),
        *_required(lane=sa.String, niceness=sa.Integer, attempt=sa.Integer, most_ranks=sa.Integer),
        *_required(faults=sa.Integer, faults_since_checkpoint=sa.Integer, seconds_used=sa.Double),
        *_required(last_event_id=sa.BigInteger, last_log_id=sa.BigInteger, created_at=TIME),
        *_optional(started_at=TIME, finished_at=TIME, retry_at=TIME),
        *_optional(group_id=sa.String, idempotency_key=sa.String, status_reason=sa.String),
        *_required(submitted_spec=sa.Text, spec=sa.Text, progress=sa.Text),
        *_required(losses=sa.Text, warnings=sa.Text, folders=sa.Text),
        *_optional(last_resume=sa.Text, best=sa.Text, checkpoint=sa.Text, error=sa.Text),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'paused', 'succeeded', 'failed', 'cancelled')",
            name="ck_jobs_status",
        ),
        sa.CheckConstraint(
            "(finished_at IS NOT NULL) = (status IN ('succeeded', 'failed', 'cancelled'))",
            name="ck_jobs_finished_when_ended",
        ),
        sa.UniqueConstraint("owner", "idempotency_key", name="uq_jobs_owner_idempotency_key"),
    )
    op.create_index("ix_jobs_status", "jobs", ["status", "id"])
    op.create_index("ix_jobs_owner", "jobs", ["owner", "id"])
    op.create_index("ix_jobs_owner_status", "jobs", ["owner", "status", "id"])
    op.create_index("ix_jobs_queue", "jobs", ["status", "lane", "niceness", "id", "retry_at"])
    backs_off = sa.text("retry_at IS NOT NULL")
    op.create_index(
        "ix_jobs_retry", "jobs", ["retry_at"], sqlite_where=backs_off, postgresql_where=backs_off
    )
    _table_of_a_job("tags", ["tag", "job_id"], *_required(tag=sa.String))
    op.create_index("ix_tags_job", "tags", ["job_id"])


def _create_placements() -> None:
    _table(
        "workers",
        ["id"],
        *_required(id=sa.String, name=sa.String, offer=sa.Text, sees=sa.Text),
        *_required(online=sa.Boolean, leaving=sa.Boolean, last_seen_at=TIME),
        sa.UniqueConstraint("name", name="uq_workers_name"),
    )
    op.create_index("ix_workers_online", "workers", ["online"])
    _table_of_a_job(
        "attempts",
        ["job_id", "number"],
        *_required(number=sa.Integer, placement=sa.Text, started_at=TIME),
        *_optional(finished_at=TIME, end_reason=sa.String, error=sa.Text),
    )
    _table(
        "assignments",
        ["id"],
        *_required(id=sa.String, job_id=sa.String, attempt=sa.Integer, worker_id=sa.String),
        *_required(devices=sa.Text, reports_taken=sa.BigInteger, log_bytes=sa.BigInteger),
        *_required(exited=sa.Boolean),
        *_optional(finished_at=TIME),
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


def _create_results() -> None:
    _table_of_a_job(
        "events",
        ["job_id", "id"],
        *_required(id=sa.BigInteger, type=sa.String, attempt=sa.Integer),
        *_required(created_at=TIME, data=sa.Text),
    )
    _table_of_a_job(
        "epochs",
        ["job_id", "epoch"],
        *_required(epoch=sa.BigInteger, record=sa.Text),
        *_optional(loss=sa.Double, val_loss=sa.Double),
    )
    op.create_index("ix_epochs_best", "epochs", ["job_id", "val_loss", "epoch"])
    _table_of_a_job(
        "logs", ["job_id", "id"], *_required(id=sa.BigInteger, rank=sa.Integer, text=sa.String)
    )
    file = {
        "file_id": sa.String,
        "sha256": sa.String,
        "size_bytes": sa.BigInteger,
        "created_at": TIME,
    }
    _table_of_a_job(
        "checkpoints",
        ["job_id", "step"],
        *_required(step=sa.BigInteger, epoch=sa.BigInteger, **file),
    )
    for name in ("artifacts", "inherited"):
        _table_of_a_job(name, ["job_id", "name"], *_required(name=sa.String, **file))
        op.create_index(f"ix_{name}_file", name, ["file_id"])


def _create_uploads() -> None:
    upload = {"id": sa.String, "owner": sa.String, "name": sa.String, "created_at": TIME}
    _table(
        "datasets",
        ["id"],
        *_required(**upload, status=sa.String, facts=sa.Text, file_ids=sa.Text),
        *_optional(error=sa.Text, path=sa.String, stamp=sa.String, manifest=sa.Text),
    )
    _table(
        "files",
        ["id"],
        *_required(**upload, file_id=sa.String, sha256=sa.String, size_bytes=sa.BigInteger),
    )
    _table_of_a_job("inputs", ["input_id", "job_id"], *_required(input_id=sa.String))
    op.create_index("ix_inputs_job", "inputs", ["job_id"])
