"""Intel's offline compiler, from Debian sid: Debian 12's knows no B-series GPU.

It needs sid's C library, so its packages are unpacked under build/ and never installed.
"""

import fcntl
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_FOLDER = Path(__file__).resolve().parents[2] / "build" / "ocloc"
_PACKAGES = ("intel-ocloc", "libigc2", "libigdfcl2")


def ocloc_command() -> list[str]:
    """Fetches the compiler if needed. Sid keeps only its newest: delete build/ocloc to follow it."""
    _FOLDER.parent.mkdir(exist_ok=True)
    with _FOLDER.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _FOLDER.exists():
            _unpack()
    program = max(_FOLDER.glob("usr/bin/ocloc*"), default=None)
    loader = next(_FOLDER.glob("usr/lib/*/ld-linux*.so.*"), None)
    if program is None or loader is None:
        raise SystemExit(f"{_FOLDER} holds no compiler. Delete it, and it is fetched again.")
    return [str(loader), "--library-path", str(loader.parent), str(program)]


def _unpack() -> None:
    print(f"Fetching Intel's offline compiler into {_FOLDER}.", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=_FOLDER.parent) as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()  # nothing counts as installed, so every library is fetched
        (state / "sources.list").write_text(f"deb {_debian_mirror()} sid main\n")
        settings = {
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Debug::NoLocking": "true",  # the system's lock needs root
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        _run(*apt, "update", "--error-on=any")
        _run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *_PACKAGES)
        for package in state.glob("archives/*.deb"):
            _run("dpkg-deb", "--extract", str(package), str(state / "files"))
        (state / "files").rename(_FOLDER)  # whole or not at all


def _debian_mirror() -> str:
    """The one that this system uses, whose keys apt has."""
    if shutil.which("apt-get") is not None:
        listed = _run(
            "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)", "Component: main"
        )
        for mirror in listed.split():
            if mirror.rstrip("/").endswith("/debian"):
                return mirror
    raise SystemExit(
        "Intel's offline compiler comes from a Debian mirror, and apt lists none. Use a Debian container."
    )


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Fetching Intel's offline compiler failed:\n{done.stdout}{done.stderr}")
    return done.stdout
