"""Opens the place where the database says that its files are, and no other."""

import logging
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import Engine
from sqlmodel import Session, select

from trainport.settings import LOCAL
from trainport_service.errors import CannotStart
from trainport_service.storage import Storage, folder_of, installation_folders
from trainport_service.storage.bucket import Bucket, BucketAway
from trainport_service.tables import InstallationRow

logger = logging.getLogger(__name__)


def open_storage(writer: Engine, data_dir: Path, place: str, recorded: Collection[str]) -> Storage:
    """Removes the files that are not `recorded`."""
    with Session(writer) as session:
        row = session.exec(select(InstallationRow)).one()
        installation, known = row.id, row.storage
        # A database with no files yet, such as one that `keys create` has made, may go anywhere.
        is_first_use = known == LOCAL != place and not recorded and row.spare_storage is None
    if known != place and not is_first_use:
        where = (
            "its data folder. Leave --storage out"
            if known == LOCAL
            else f"{known}. Give that as --storage"
        )
        raise CannotStart(
            f"The database's files are in {where}, or move them first: `trainport move-storage "
            f"{place}`."
        )
    folder = folder_of(data_dir, installation)
    try:
        bucket = None if place == LOCAL else Bucket(place, installation)
        if bucket and is_first_use:
            require_unused(bucket)
            with Session(writer) as session, session.begin():
                session.get_one(InstallationRow, installation).storage = place
        elif recorded:
            require_present(bucket, folder, len(recorded))
        if bucket:
            bucket.mark()
        storage = Storage(data_dir, installation, bucket)
        if missing := storage.sweep(recorded):
            where = bucket.url if bucket else str(folder)
            logger.warning("%d stored files are missing from %s", len(missing), where)
        if others := [path for path in installation_folders(data_dir) if path != folder]:
            logger.warning("%s belongs to another database: is --database-url right?", others[0])
    except BucketAway as error:
        raise CannotStart(f"{place} cannot be used: {error.cause}.") from None
    except OSError as error:
        raise CannotStart(f"{error}. Fix that, or give another --data-dir.") from None
    return storage


def require_unused(bucket: Bucket) -> None:
    """Two copies of a database in one place would each sweep away the other's files."""
    if bucket.is_used():
        raise CannotStart(
            f"{bucket.url} holds the files of another copy of this database. Give another prefix."
        )


def require_present(bucket: Bucket | None, folder: Path, count: int) -> None:
    known = f"The database knows of {count:,} stored files"
    if bucket and not bucket.is_used():
        raise CannotStart(
            f"{known}, but {bucket.url} is empty. Give the AWS_ENDPOINT_URL that the service had. "
            f"If the files are lost for good, make an object {bucket.url}/trainport to go on "
            "without them."
        )
    if not bucket and not folder.exists():
        raise CannotStart(
            f"{known}, but there is no {folder}. Give the --data-dir that belongs to it. If the "
            "files are lost for good, make that folder to go on without them."
        )
