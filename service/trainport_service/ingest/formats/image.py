"""A single image, for prediction."""

from trainport.manifest import Manifest
from trainport_service.ingest.image_set import store_images
from trainport_service.ingest.intake import Intake, Source
from trainport_service.ingest.members import Member, starts_as_image


def recognises(source: Source) -> bool:
    return starts_as_image(source.head)


def read(source: Source, intake: Intake) -> Manifest:
    name = intake.request.filename.replace("\\", "/").rpartition("/")[2]
    member = Member(name, source.path.stat().st_size, lambda: source.path.open("rb"))
    return store_images([member], [], intake)
