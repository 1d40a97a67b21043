"""Files from the Hugging Face hub: all of one commit, and absent only if the hub says "not found".

huggingface_hub downloads them. But it gives one error for a missing file and for an outage, and retries
for minutes, so each file is asked for here first. It is imported late, since a folder does not need it.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.file_names import CONFIG_FILE, is_weights

_SECONDS_IF_CACHED = 5  # for the hub's first answer, where the cache could stand in
_PAUSES_SECONDS = (0.25, 0.75)  # between tries
_NOT_FOUND, _TOO_MANY_REQUESTS, _PARTIAL_CONTENT = 404, 429, 206
_Answer = TypeVar("_Answer")

_log = logging.getLogger(__name__)


class HubError(InputError):
    """The hub, or without it the cache, does not have what is needed."""


class Hub:
    """As one run sees it."""

    def __init__(
        self, cache_dir: str | Path | None = None, token: str | bool | None = None, is_offline: bool = False
    ) -> None:
        self.cache_dir = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
        self.token, self.is_offline = token, is_offline
        self.is_silent = False  # so that several cached models do not each wait for it
        self._repositories: dict[tuple[str, str], Repository] = {}

    def repository(self, name: str, revision: str | None) -> "Repository":
        if (key := (name, revision or "main")) not in self._repositories:
            self._repositories[key] = Repository(self, *key)
        return self._repositories[key]


class Repository:
    """The first question settles the commit, and whether the hub or the cache decides."""

    def __init__(self, hub: Hub, name: str, revision: str) -> None:
        from huggingface_hub import constants, errors, hf_hub_url

        try:
            hf_hub_url(name, CONFIG_FILE)
        except errors.HFValidationError:
            raise HubError(f"Cannot get {name}: there is no such folder or hub model.") from None
        self._hub, self._name, self._revision = hub, name, revision
        self._cache = Path(hub.cache_dir or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        self._exists: dict[str, bool] = {}
        self._listed: dict[str, list[str]] = {}
        self.commit: str | None = None
        self.outage: str | None = None  # why the cache decides

    @property
    def snapshot(self) -> Path:
        """The commit's folder in the cache."""
        return self._cache / "snapshots" / str(self.commit)

    def has(self, filename: str) -> bool:
        # Not by an optional file, whose failure alone must not pass for an outage.
        for name in (CONFIG_FILE, filename):
            if self.commit is None and self.outage is None and name not in self._exists:
                self._settle(name)
        if self.commit is not None and (self.snapshot / filename).is_file():
            return True
        if self.outage is not None and (self.snapshot / filename).is_symlink():
            raise HubError(
                f"Cannot get {filename} of {self._name}: the cache has lost it, and {self.outage}."
            )
        if self.outage is not None or self._absence_note(filename).exists():
            return False
        if filename not in self._exists:
            try:
                self._exists[filename] = _retried(partial(self._ask, filename))[0]
            except Exception as error:  # whatever the library's HTTP client raises
                raise self._failure(filename, error) from None
        return self._exists[filename]

    def find(self, filename: str) -> Path | None:
        """Downloads it if need be."""
        from huggingface_hub import hf_hub_download

        if not self.has(filename):
            return None
        hub = self._hub
        try:
            path = hf_hub_download(
                self._name, filename, revision=self.commit, cache_dir=hub.cache_dir, token=hub.token
            )
        except Exception as error:  # a full disk too
            raise self._failure(filename, error.__cause__ or error) from None
        if not self._has_weights(self._cached_commit()):
            self.keep()
        return Path(path)

    def keep(self) -> None:
        """Makes this the commit for starts without the hub. It must not displace a whole model too early."""
        if self._revision != self.commit != self._cached_commit() and self.snapshot.is_dir():
            with suppress(OSError):  # the cache may be read-only
                (reference := self._cache / "refs" / self._revision).parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(str(self.commit))

    def files_in(self, folder: str) -> list[str]:
        """With the folder's name in front."""
        from huggingface_hub import constants

        def listed() -> list[str]:
            url = f"{constants.ENDPOINT}/api/models/{self._name}/tree/{self.commit}/{folder}"
            with self._get(url, {}, constants.HF_HUB_ETAG_TIMEOUT) as response:
                return [str(entry["path"]) for entry in json.loads(response.read())]

        if folder not in self._listed:
            names = [f"{folder}/{path.name}" for path in (self.snapshot / folder).glob("*")]
            has_started_before = self._has_weights(self.commit)
            try:
                if self.commit is not None and self.outage is None:
                    names = _hurried(listed) if has_started_before else _retried(listed)
            except Exception as error:
                if _status(error) != _NOT_FOUND and not has_started_before:
                    raise self._failure(f"{folder}/", error) from None
            self._listed[folder] = names
        return self._listed[folder]

    def files(self) -> list[str]:
        """All of them; without the hub, those in the cache."""
        from huggingface_hub import HfApi, constants

        if "" not in self._listed:
            self.has(CONFIG_FILE)  # settles the commit
            cached = [
                path.relative_to(self.snapshot).as_posix()
                for path in self.snapshot.rglob("*")
                if path.is_file()
            ]
            api = HfApi(constants.ENDPOINT, self._hub.token)
            ask = partial(api.list_repo_files, self._name, revision=self.commit or self._revision)
            try:
                self._listed[""] = cached if self.outage else _retried(ask)
            except Exception as error:
                if not self._has_weights(self.commit):
                    raise self._failure("the list of files", error) from None
                self._listed[""] = cached
        return self._listed[""]

    def size(self, filename: str) -> int:
        """In bytes, as the hub says."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._name, filename, revision=self.commit)
        ask = partial(get_hf_file_metadata, url, token=self._hub.token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        try:
            return _retried(ask).size or 0
        except Exception as error:
            raise self._failure(filename, error) from None

    def read(self, filename: str, start: int, count: int) -> bytes | None:
        """A part of a file that is not downloaded. None: this hub sends only whole files."""
        from huggingface_hub import constants, hf_hub_url

        def part() -> bytes | None:
            url = hf_hub_url(self._name, filename, revision=self.commit)
            wanted = {"Range": f"bytes={start}-{start + count - 1}"}
            with self._get(url, wanted, constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
                if start and response.status_code != _PARTIAL_CONTENT:
                    return None
                return bytes(next(response.iter_bytes(count), b""))

        try:
            return _retried(part)
        except Exception as error:
            raise self._failure(filename, error) from None

    @contextmanager
    def _get(self, url: str, headers: dict[str, str], seconds: float) -> Iterator[Any]:
        from huggingface_hub import constants, get_session, get_token

        token = self._hub.token
        if token is True or (token is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            token = get_token()
        headers = headers | ({"Authorization": f"Bearer {token}"} if token else {})
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=seconds
        ) as answer:
            answer.raise_for_status()
            yield answer

    def _settle(self, filename: str) -> None:
        from huggingface_hub import constants, errors

        cached = self._cached_commit()
        if self._hub.is_offline or constants.is_offline_mode():
            self.commit, self.outage = cached, "the hub is not asked in offline mode"
            return
        if cached and self._hub.is_silent:
            self.commit, self.outage = cached, "the hub did not answer in time"
            return
        ask = partial(self._ask, filename)
        try:
            self._exists[filename], self.commit = _hurried(ask) if cached else _retried(ask)
        except Exception as error:
            if cached is None or isinstance(error, errors.RevisionNotFoundError):
                raise self._failure(filename, error) from None
            self._hub.is_silent |= isinstance(error, TimeoutError)
            self.commit, self.outage = cached, self._cause(error)
        if self.commit is None and cached and (self._cache / "snapshots" / cached / filename).is_file():
            self.commit, self.outage = cached, "the hub no longer has it"
        if self.outage is not None:
            _log.warning("Taking %s from the cache, since %s.", self._name, self.outage)

    def _ask(self, filename: str) -> tuple[bool, str | None]:
        """Whether the file exists, and in which commit. A mirror's "not found" may name none."""
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._name, filename, revision=self.commit or self._revision)
        try:
            metadata = get_hf_file_metadata(url, token=self._hub.token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.HfHubHTTPError as error:
            is_misnamed = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
            if _status(error) != _NOT_FOUND or (is_misnamed and self.commit is None):
                raise
            commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            if self.commit is not None and commit == self.commit:
                with suppress(OSError):
                    (note := self._absence_note(filename)).parent.mkdir(parents=True, exist_ok=True)
                    note.touch()
            return False, commit if commit and commit.isalnum() else None
        if not (metadata.commit_hash or "").isalnum():
            raise errors.FileMetadataError("its answer names no commit. Check HF_ENDPOINT and any proxy")
        return True, metadata.commit_hash

    def _absence_note(self, filename: str) -> Path:
        return self._cache / ".no_exist" / str(self.commit) / filename

    def _cached_commit(self) -> str | None:
        commit = self._revision
        with suppress(OSError, ValueError):
            commit = (self._cache / "refs" / self._revision).read_text().strip()
        return commit if commit.isalnum() and (self._cache / "snapshots" / commit).is_dir() else None

    def _has_weights(self, commit: str | None) -> bool:
        return any(is_weights(path.name) for path in (self._cache / "snapshots" / str(commit)).rglob("*"))

    def _failure(self, filename: str, error: BaseException) -> HubError:
        return HubError(f"Cannot get {filename} of {self._name}: {self._cause(error)}.")

    def _cause(self, error: BaseException) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return "it is gated. Accept its terms on huggingface.co and run `hf auth login`"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {self._revision!r}"
        if isinstance(error, errors.RepositoryNotFoundError):
            return "there is no such folder or hub model. If it is private, run `hf auth login`"
        if status := _status(error):
            return f"the hub answered with status {status}"
        if isinstance(error, TimeoutError):
            return "the hub did not answer in time"
        return f"the transfer failed ({type(error).__name__}: {error})"


def _status(error: BaseException) -> int | None:
    status: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return status


def _retried(ask: Callable[[], _Answer]) -> _Answer:
    for pause in _PAUSES_SECONDS:
        try:
            return ask()
        except Exception as error:
            if (status := _status(error)) and status < 500 and status != _TOO_MANY_REQUESTS:
                raise
        time.sleep(pause)
    return ask()


def _hurried(ask: Callable[[], _Answer]) -> _Answer:
    """On a thread that can be left behind, since no timeout covers the name lookup and every redirect."""
    answer: Future[_Answer] = Future()

    def run() -> None:
        try:
            answer.set_result(_retried(ask))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    return answer.result(_SECONDS_IF_CACHED)
