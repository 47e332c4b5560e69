"""A single image, for prediction."""

from service.ingest.image_set import store_images
from service.ingest.intake import Intake, Source
from service.ingest.members import Member, starts_as_image
from trainport.manifest import Manifest


def recognises(source: Source) -> bool:
    return starts_as_image(source.head)


def read(source: Source, intake: Intake) -> Manifest:
    name = intake.request.filename.replace("\\", "/").rpartition("/")[2]
    member = Member(name, source.path.stat().st_size, lambda: source.path.open("rb"))
    return store_images([member], intake)
