"""The real client, offline. Its files are read back as `wandb sync` would send them."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

from revformer.training.reporting.wandb import WandbConfig, WandbLogger
from tests.tiny_runs import column, train

BLOCK = 32768


def records(path):
    """A LevelDB log: after a header, fragments with 7 bytes in front, in blocks of 32 KiB."""
    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := BLOCK - at % BLOCK) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_runs(directory):
    runs = []
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        found = list(records(path))
        start = next(record.run for record in found if record.HasField("run"))
        rows = [
            {
                item.key or item.nested_key[0]: json.loads(item.value_json)
                for item in record.history.item
            }
            for record in found
            if record.HasField("history")
        ]
        config = {item.key: json.loads(item.value_json) for item in start.config.update}
        runs.append({"id": start.run_id, "group": start.run_group, "config": config, "rows": rows})
        runs[-1]["resume"] = start.resume
    return runs


def test_a_resumed_run_keeps_its_id_and_logs_each_step_once(tmp_path):
    run = train(
        tmp_path / "run", "wandb.mode=offline", "trainer.save_every=3", "optim.decay_steps=9"
    )
    train(run, f"resume={run}/checkpoints/step-00000003", "trainer.steps=9")
    first, second = wandb_runs(run)
    rows = first["rows"] + second["rows"]
    assert first["id"] == second["id"]
    assert second["resume"]  # or `wandb sync` would replace the first part with it
    assert [row["_step"] for row in rows] == list(range(1, 10))
    assert [row["train/loss"] for row in rows] == column(run)
    assert first["config"]["model"]["max_len"] == 32
    assert "sample" in rows[-1]


def test_a_sample_stays_text(tmp_path):
    logger = WandbLogger(WandbConfig("offline"), tmp_path, "abc", {})
    logger.log({"step": 1}, "<script>x</script>")
    assert 0 < logger._run.settings.finish_timeout < 300  # Slurm's notice before a requeue
    logger.finish(failed=False)
    (page,) = tmp_path.glob("wandb/offline-run-*/files/media/html/*.html")
    assert "&lt;script&gt;x" in page.read_text()


def test_trouble_with_wandb_does_not_end_a_run(tmp_path, caplog):
    run = train(tmp_path / "run", "wandb.mode=offline", "wandb.project=no/such:name")
    assert len(column(run)) == 6
    assert "going on without it" in caplog.text
