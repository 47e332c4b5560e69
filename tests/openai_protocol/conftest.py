from tests.service.conftest import _all_on_postgres_if_asked, postgres  # noqa: F401
