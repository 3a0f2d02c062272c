"""Short texts on disk, shared between processes. An entry that cannot be read or written is just absent."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import tilewright


def digest(*parts: str) -> str:
    hashes = (hashlib.sha256(part.encode(errors="surrogatepass")).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def _code_digest() -> str:
    walk = os.walk(Path(tilewright.__file__).parent, followlinks=True)
    files = sorted(Path(top, name) for top, _, names in walk for name in names if name.endswith(".py"))
    return digest(*(file.read_text(encoding="utf-8") for file in files))


_CODE = _code_digest()  # now, and not at the first use, so that it describes the code that was imported


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or Path(caches, "tilewright"))


def read(key: str) -> str | None:
    try:
        return _path(key).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError):
        return None


def write(key: str, text: str) -> None:
    """A reader sees the whole text or none of it."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)


def _path(key: str) -> Path:
    return folder() / f"{digest(_CODE, key)}.txt"
