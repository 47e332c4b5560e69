from tests.access.conftest import shared_team, team  # noqa: F401
from tests.cli.conftest import trainport  # noqa: F401
from tests.service.conftest import (  # noqa: F401
    own_service,
    postgres,
    refused,
    service,
    shared_service,
)
