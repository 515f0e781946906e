import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder that record.py filled from one release. Tests only read it."""
    return request.param


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    """A copy of that folder, as the working directory."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    return Path.cwd()
