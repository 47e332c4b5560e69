"""What all tables share."""

from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Column, Dialect, ForeignKeyConstraint, MetaData, Text, TypeDecorator
from sqlmodel import Field, SQLModel

Json = dict[str, Any]


class Document(TypeDecorator[Any]):
    """A value that is stored as JSON. Assign a new one: a change in place is not noticed."""

    impl = Text
    cache_ok = True

    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.shape = shape
        self._adapter = TypeAdapter(shape)

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.validate_json(value)


def document(shape: Any, *, nullable: bool = False, **options: Any) -> Any:
    if nullable:
        options["default"] = None
    return Field(sa_column=Column(Document(shape), nullable=nullable), **options)


def belongs_to(*targets: str, columns: tuple[str, ...] = ("job_id",)) -> ForeignKeyConstraint:
    # Deferred, so that the rows of one transaction can be written in any order.
    return ForeignKeyConstraint(
        columns, targets, ondelete="CASCADE", deferrable=True, initially="DEFERRED"
    )


class Row(SQLModel):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(referred_table_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )


class InstallationRow(Row, table=True):
    """One row, whose id names the folder of this database's files."""

    __tablename__ = "installation"

    id: str = Field(primary_key=True)
    storage: str = Field(sa_column_kwargs={"server_default": "local"})
    """Where the files are, as `--storage` names it."""
    spare_storage: str | None = None
    """Holds copies that a move has yet to finish, or originals that it has yet to remove."""
