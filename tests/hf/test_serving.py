"""A tuned SmolLM2 in llama.cpp and Ollama, through their own converters.

`make test-serving` installs them, and names their folder in SERVERS.
"""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import revformer
from revformer.hf.export import export_transformers
from tests.cli.test_tutorials import commands_in
from tests.hf.test_finetune import finetune, turns, write_chats
from tests.hf.tiny import download
from tests.tiny_runs import free_port, wait_for

pytestmark = pytest.mark.skipif("SERVERS" not in os.environ, reason="run `make test-serving`")
SERVERS = Path(os.environ.get("SERVERS", "")).absolute()
LLAMA, OLLAMA = SERVERS / "llama.cpp/bin", SERVERS / "ollama/bin/ollama"
NAME, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is 7 + 1?"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The folder of a run and its exports, and the run's answer."""
    download(NAME)
    folder = tmp_path_factory.mktemp("tuned")
    chats = [turns(f"What is {n} + 1?", f"Aye, {n + 1}, matey.") for n in range(40)]
    keys = "model.lora_rank=4 data.seq_len=64 optim.warmup_steps=0 optim.lr=3e-3 trainer.steps=8"
    more = "trainer.batch_size=2", "trainer.sample=false", "trainer.eval_tokens=64"
    finetune(run := folder / "run", NAME, write_chats(folder, chats), *keys.split(), *more)
    model = revformer.load(run)
    prompt = torch.tensor([model.tokenizer.prompt(QUESTION)])
    answer = model.tokenizer.decode(model.generate(prompt, 20, 0)[0, prompt.shape[1] :])
    assert answer.startswith("Aye")
    export_transformers(model, folder / "merged")
    return folder, answer


def ask(command, before=(), env=None, cwd=None):
    """Starts a server on loopback, runs the commands `before`, and returns the reply."""
    address = f"127.0.0.1:{(port := free_port())}"
    closed = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://127.0.0.1:{free_port()}")
    env = os.environ | closed | {"OLLAMA_HOST": address, "NO_PROXY": "127.0.0.1"} | (env or {})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up():
        with suppress(OSError):
            return direct.open(f"http://{address}/v1/models").status == 200

    with subprocess.Popen([str(x).format(port=port) for x in command], env=env) as server:
        try:
            wait_for(is_up)
            for earlier in before:
                subprocess.run(earlier, env=env, cwd=cwd, check=True, stdin=subprocess.DEVNULL)
            request = {"model": "tuned", "messages": [{"role": "user", "content": QUESTION}]}
            body = json.dumps(request | {"temperature": 0, "max_tokens": 20}).encode()
            headers = {"Content-Type": "application/json"}
            post = urllib.request.Request(f"http://{address}/v1/chat/completions", body, headers)
            (choice,) = json.load(direct.open(post))["choices"]
        finally:
            server.terminate()
    return choice["message"]["content"], choice["finish_reason"]


def test_llama_cpp_answers_as_the_run_does_and_stops(tuned):
    folder, answer = tuned
    converter = [sys.executable, LLAMA / "convert_hf_to_gguf.py", folder / "merged"]
    subprocess.run([*converter, "--outfile", folder / "tuned.gguf"], check=True)
    options = "--jinja --host 127.0.0.1 --port {port} --ctx-size 256 --threads 1".split()
    assert ask([LLAMA / "llama-server", "-m", folder / "tuned.gguf", *options]) == (answer, "stop")


def test_ollama_answers_as_the_run_does_and_stops(tuned):
    folder, answer = tuned
    shown = [[OLLAMA, *x[1:]] for x in commands_in("finetune", folder) if x[0] == "ollama"]
    env = {"HOME": str(folder), "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "256"}
    assert ask([OLLAMA, "serve"], shown, env, folder) == (answer, "stop")
