"""Finds a model's files in a folder or on the Hugging Face hub."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, names: Sequence[str]) -> tuple[str, Path] | None:
        """The first of these files that is there."""
        return next(((name, self._path / name) for name in names if os.path.isfile(self._path / name)), None)


class Repository:
    """What is in the Hugging Face cache is used with no request."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._commit: str | None = None  # of the first file, so that a config and its weights belong together

    def find(self, names: Sequence[str]) -> tuple[str, Path] | None:
        """The first of these files that is cached, or else the first that the hub has."""
        for fetch in (self._cached, self._download):
            for name in names:
                if path := fetch(name):
                    self._commit = path.parents[name.count("/")].name
                    return name, path
        return None

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self._name, name, revision=self._commit)
        return Path(path) if isinstance(path, str) else None

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would log each retry
        try:
            # With no network this fails at once, where a download would retry for half a minute.
            get_hf_file_metadata(hf_hub_url(self._name, name, revision=self._commit))
            return Path(hf_hub_download(self._name, name, revision=self._commit))
        except errors.GatedRepoError:
            cause = "it is gated: accept its terms on the hub, and set HF_TOKEN"
        except errors.RepositoryNotFoundError:
            cause = "the hub has no such model, or it is private"
        except errors.HfHubHTTPError as error:
            if isinstance(error, errors.EntryNotFoundError):
                return None
            cause = f"the hub answered with status {error.response.status_code}"
        except errors.OfflineModeIsEnabled:
            cause = "HF_HUB_OFFLINE is set"
        except Exception as error:  # these depend on the hub's version and its HTTP client
            is_local = isinstance(error, OSError) and error.filename
            cause = f"{error}" if is_local else "there is no network, or the connection broke"
        raise RuntimeError(f"{self._name} is no folder, and its {name} cannot be downloaded: {cause}")


def open_source(model: str) -> Folder | Repository:
    if os.path.isdir(model):
        return Folder(Path(model))
    if os.path.exists(model):
        raise ValueError(f"{model} is a file: give the folder that holds the model's config.json")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise ValueError(f"there is no folder {model!r}, and it is not a hub id such as descript/dac_24khz")
    return Repository(model)
