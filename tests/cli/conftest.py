from functools import cache

import pytest
from cli import published


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """For a kind of codec: its folder, which must not be changed, and its makers' resynthesis."""

    @cache
    def saved(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, published.save(kind, folder)

    return saved
