"""A model's files, in a folder or in a repository on the Hugging Face hub."""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from pathlib import Path

from snakefuse.models import checkpoint

_HUB_SECONDS = 10  # to wait for a repository's list of files, before its cached copy is used


class Source(ABC):
    """`str()` names it for a message."""

    @abstractmethod
    def names(self, subfolder: str = "") -> list[str]:
        """Of the files at its top, or in a subfolder such as "vae/"."""

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """Where this file is on disk."""

    def fetch_checkpoint(self, name: str) -> Path:
        """The same, and if it is an index, its shards are fetched to lie beside it."""
        path = self.fetch(name)
        if checkpoint.is_index(path.name):
            for shard in checkpoint.shard_names(path):
                self.fetch(posixpath.join(posixpath.dirname(name), shard))
        return path


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def names(self, subfolder: str = "") -> list[str]:
        return sorted(path.name for path in (self._path / subfolder).glob("*") if os.path.isfile(path))

    def fetch(self, name: str) -> Path:
        return self._path / name


class Repository(Source):
    """Files are downloaded one by one, into the Hugging Face cache. If the hub is out of reach, that cache serves."""

    def __init__(self, name: str, revision: str | None) -> None:
        try:
            from huggingface_hub import HfApi, snapshot_download
        except ImportError:
            raise RuntimeError(
                f"{name} is no folder, and the hub needs huggingface_hub: install snakefuse with its extra [hub]"
            ) from None
        self._name, self._revision = name, revision
        self._cached: Folder | None = None
        try:
            listing = HfApi().model_info(name, revision=revision, timeout=_HUB_SECONDS)
        except Exception as error:  # the hub's errors depend on its version and its HTTP client
            try:
                snapshot = snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
            except (OSError, ValueError):
                raise RuntimeError(f"{name} is no folder, and cannot be downloaded: {_cause(error)}") from error
            self._cached = Folder(Path(snapshot))
            self._label = f"the cached copy of {name} ({_cause(error)})"
        else:
            self._label, self._files = name, [each.rfilename for each in listing.siblings or []]

    def __str__(self) -> str:
        return self._label

    def names(self, subfolder: str = "") -> list[str]:
        if self._cached:
            return self._cached.names(subfolder)
        return [name for folder, name in map(posixpath.split, self._files) if folder == subfolder.rstrip("/")]

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        subfolder, filename = posixpath.split(name)
        if filename not in self.names(subfolder):
            raise RuntimeError(f"{self} holds no {name}")
        if self._cached:
            return self._cached.fetch(name)
        try:
            path = Path(hf_hub_download(self._name, name, revision=self._revision))
        except Exception as error:
            raise RuntimeError(f"cannot download the {name} of {self}: {_cause(error)}") from error
        self._revision = path.parents[name.count("/")].name  # its commit, so that all the files belong together
        return path


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "it is gated: accept its terms on the hub, and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model, or it is private"
        case errors.RevisionNotFoundError():
            return "it has no such revision"
        case errors.HfHubHTTPError() if error.response is not None:  # before version 1, a broken connection is one too
            return f"the hub answered with status {error.response.status_code}"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set"
    is_local = isinstance(error, errors.HFValidationError) or (isinstance(error, OSError) and error.filename)
    return str(error) if is_local else "there is no network, or the connection broke"


def open_source(source: str | os.PathLike[str], revision: str | None = None) -> Source:
    """The folder of this name if there is one, and otherwise the repository."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"source must be a folder or a hub name such as 'owner/model', got {type(source).__name__}")
    if os.path.isdir(source):
        if revision is not None:
            raise ValueError(f"revision={revision!r} needs a hub name, but {source} is a folder")
        return Folder(Path(source))
    if os.path.exists(source):
        raise ValueError(f"{source} is a file: give its folder as the source, and filename={Path(source).name!r}")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise ValueError(f"there is no folder '{source}', and it is not a hub name such as 'owner/model'")
    return Repository(source, revision)
