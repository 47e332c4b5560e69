"""How the dashboard's files are served. These need no browser."""

from pathlib import Path

from trainport_service import dashboard

STATIC = Path(dashboard.__file__).parent / "static"


def test_every_file_is_served_without_a_key_and_under_the_policy(team):
    anyone = team.calling_with(None)
    files = [path for path in STATIC.rglob("*") if path.is_file()]
    served = {f"/dashboard/{path.relative_to(STATIC)}": path for path in files}
    for url, path in (served | {"/": STATIC / "index.html"}).items():
        reply = anyone.get(url)
        assert reply.content == path.read_bytes(), url
        policy = reply.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert not any(leak in policy for leak in ("unsafe", "*", "http"))
        with_data = [rule.split()[0] for rule in policy.split(";") if "data:" in rule]
        assert with_data == ["img-src"]  # A report carries its pictures.
        assert anyone.get(url, headers={"If-None-Match": reply.headers["etag"]}).status_code == 304


def test_nothing_else_is_served(team):
    for name in ("", "pages", "absent.js", "%2e%2e/__init__.py", "%00"):
        assert team.http.get(f"/dashboard/{name}").status_code == 404, name
