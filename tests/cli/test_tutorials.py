"""The tutorials' commands and scripts, as they stand there. Runs get tiny models and few steps."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.hf.tiny import save_base
from tests.tiny_runs import ROOT, TINY, command, fork_ranks, free_port

pytestmark = pytest.mark.slow


def commands_in(tutorial, folder):
    """Also saves the scripts that come before each."""
    text = (ROOT / f"docs/tutorials/{tutorial}.md").read_text().replace("\\\n", "")
    for name, kind, code in re.findall(r"(?s)(?:`(\w+\.py)`:\s+)?```(\w+)\n(.*?)```", text):
        if kind == "python":
            (folder / name).write_text(code)
        elif kind == "sh":
            yield from map(shlex.split, code.splitlines())


def follow(tutorial, folder, smaller=lambda arguments: []):
    outputs = []
    for program, *arguments in commands_in(tutorial, folder):
        if program == "torchrun":
            arguments = ["-m", "torch.distributed.run", f"--master-port={free_port()}", *arguments]
        elif program == "ollama":  # which `make test-serving` runs
            continue
        if arguments[0] == "-m" and arguments[1].startswith("revformer"):
            _, module, *arguments = arguments
            arguments += smaller(arguments) if module == "revformer.train" else []
            outputs.append(command(module, *arguments, cwd=folder, preexec_fn=fork_ranks).stdout)
        else:
            script = [sys.executable, *arguments]
            outputs.append(subprocess.check_output(script, cwd=folder, text=True))
    return outputs


def test_the_sweep(tmp_path):
    def smaller(arguments):
        if arguments[0].startswith("resume="):
            return ["trainer.steps=8"]
        return [*(key for key in TINY if "optim.lr" not in key), "trainer.eval_tokens=500"]

    dry, sweep, _, scores, text, resumed = follow("sweep", tmp_path, smaller)
    assert "fits in" in dry
    assert len(re.findall(r"finished +sweep/\d", sweep)) == 4
    assert (tmp_path / "curves.png").exists()
    assert "bpb" in scores
    assert text.startswith("def ")
    assert "continuing from step 6" in resumed


def test_fine_tuning(tmp_path):
    keys = [f"model.pretrained={save_base(tmp_path / 'base')}", "trainer.steps=2"]
    _, training, _, answer, _, served = follow("finetune", tmp_path, lambda _: keys)
    assert '⟦{"table": ' in training
    assert answer.strip()
    assert served.strip()


def test_your_own_model(tmp_path):
    check, *peaks, training = follow("own_model", tmp_path)
    assert "bit for bit" in check
    assert all(peak.endswith("MiB\n") for peak in peaks)
    assert float(training.split()[-1]) < 0.5
