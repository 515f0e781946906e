import json
import shutil
from pathlib import Path

import pytest

from revformer.data.files import json_digest
from revformer.migrate import checksummed

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder that record.py filled from one release. Tests only read it."""
    return request.param


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    """A copy of that folder as the working directory, as if the release had run there."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    for file in Path().rglob("checkpoint.json"):
        manifest = json.loads(text := file.read_text())
        if data := manifest["config"].get("data"):
            manifest = json.loads(text.replace(str(Path(data["dir"]).parent), str(Path.cwd())))
            file.write_text(json.dumps(manifest | {"sha256": json_digest(checksummed(manifest))}))
    return Path.cwd()
