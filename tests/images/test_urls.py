import asyncio

import pytest

from tests.images.host import FILE, hosting
from xpu_llm.frontend.images import urls
from xpu_llm.frontend.images.pixels import BadImageError


@pytest.fixture
def host():
    with hosting() as host:
        yield host


def fetched(url, domains=("127.0.0.1",)):
    return asyncio.run(urls.Fetcher(domains).fetch(url, lambda size: None))


def test_an_allowed_host_is_asked_through_redirects(host):
    assert fetched(f"{host.url}/to?/to?/image") == FILE


@pytest.mark.parametrize(
    ("url", "domains"),
    [
        ("http://127.0.0.1:PORT/image", []),
        ("http://localhost:PORT/image", ["127.0.0.1"]),
        ("http://127.0.0.1@localhost:PORT/image", ["127.0.0.1"]),
        ("http://localhost:PORT/image", ["host", "*.localhost"]),
    ],
)
def test_another_host_is_not_asked(host, url, domains):
    with pytest.raises(BadImageError, match="--allowed-media-domains does not name"):
        fetched(url.replace("PORT", str(host.server_port)), domains)
    assert not host.asked


def test_a_redirect_is_checked_too(host, tmp_path):
    (path := tmp_path / "image.png").write_bytes(FILE)
    with pytest.raises(BadImageError, match="'localhost', which --allowed-media-domains"):
        fetched(f"{host.url}/to?http://localhost:{host.server_port}/image")
    with pytest.raises(BadImageError, match="Local files are never read"):
        fetched(f"{host.url}/to?{path.as_uri()}")
    assert "/image" not in host.asked


def test_names_match_whole_and_a_star_takes_subdomains():
    fetcher = urls.Fetcher(["images.test", "*.cdn.test"])  # `checked` opens no connection
    for name in ("IMAGES.test", "images.test.", "a.b.cdn.test"):
        assert fetcher.checked(f"https://{name}/a.png").path == "/a.png"
    for name in ("myimages.test", "images.test.other.test", "a.images.test", "mycdn.test"):
        with pytest.raises(BadImageError):
            fetcher.checked(f"https://{name}/a.png")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("loop", "5 redirects"),
        ("huge", "more than the 32"),
        ("endless", "more than the 32"),
        ("missing", "404"),
    ],
)
def test_limits(host, path, words):
    with pytest.raises(BadImageError, match=words):
        fetched(f"{host.url}/{path}")


def test_a_silent_host_is_given_up(host, monkeypatch):
    monkeypatch.setattr(urls, "_SECONDS", 0.1)
    with pytest.raises(BadImageError, match="did not arrive"):
        fetched(f"{host.url}/slow")
