"""Endpoints, their versions, and the devices that they hold."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    moment = sa.DateTime(timezone=True)
    op.create_table(
        "endpoints",
        *_required(sa.String, "name", "owner"),
        *_required(sa.Integer, "version", "devices"),
        sa.Column("idle_seconds", sa.Integer),
        *_required(moment, "created_at", "updated_at"),
        sa.PrimaryKeyConstraint("name", name="pk_endpoints"),
    )
    op.create_table(
        "endpoint_versions",
        *_required(sa.String, "endpoint", "job_id", "kind"),
        *_required(sa.Integer, "version"),
        sa.Column("replaced", sa.Integer),
        *_required(sa.Boolean, "runs_code"),
        *_required(moment, "created_at"),
        sa.PrimaryKeyConstraint("endpoint", "version", name="pk_endpoint_versions"),
        _owned("fk_endpoint_versions_endpoints", ["endpoint"], ["endpoints.name"]),
    )
    op.create_index("ix_endpoint_versions_job", "endpoint_versions", ["job_id"])
    op.create_table(
        "endpoint_files",
        *_required(sa.String, "endpoint", "name", "file_id", "sha256"),
        *_required(sa.Integer, "version"),
        *_required(sa.BigInteger, "size_bytes"),
        sa.PrimaryKeyConstraint("endpoint", "version", "name", name="pk_endpoint_files"),
        _owned(
            "fk_endpoint_files_endpoint_versions",
            ["endpoint", "version"],
            ["endpoint_versions.endpoint", "endpoint_versions.version"],
        ),
    )
    op.create_index("ix_endpoint_files_file", "endpoint_files", ["file_id"])
    op.create_table(
        "endpoint_claims",
        *_required(sa.String, "endpoint", "owner"),
        *_required(sa.Boolean, "runs_code"),
        *(sa.Column(name, sa.String) for name in ("extra", "worker_id", "lost_worker_id")),
        *_required(sa.BigInteger, "least_bytes"),
        sa.Column("device", sa.Integer),
        sa.PrimaryKeyConstraint("endpoint", name="pk_endpoint_claims"),
    )


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _owned(name: str, columns: list[str], owners: list[str]) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(
        columns, owners, name=name, ondelete="CASCADE", deferrable=True, initially="DEFERRED"
    )
