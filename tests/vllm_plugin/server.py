"""`vllm serve` in a child process, and a client on loopback that has the `generate` of an Engine."""

import json
import os
import socket
import sys
import time
import urllib.request

from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.serving.children import PATIENCE, ChildError
from benchmarks.serving.engine import LARGEST, settings_for
from tests.vllm_plugin.engine import PROBE
from tests.vllm_plugin.models import VOCABULARY, engine_sizes

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_tokenizer(folder):
    """Token 7 is the word "7"."""
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def flags_of(settings):
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}"
            yield from map(str, value) if isinstance(value, list) else [json.dumps(value).strip('"')]


def run_in_background(arguments):
    """As the `vllm` command does."""
    if pid := os.fork():
        return pid
    try:
        from vllm.entrypoints.cli.main import main

        sys.argv = ["vllm", *arguments]
        main()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


class Server:
    def __init__(self, launch, model, tokenizer, **settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": None}  # the first, for the probe
        child = launch.child(**variables)
        own = {"host": "127.0.0.1", "port": self.port, "tokenizer": str(tokenizer), "skip_tokenizer_init": False}
        own |= {"worker_extension_cls": PROBE, "tokenizer_mode": "hf", "return_tokens_as_token_ids": True}
        flags = flags_of(settings_for(launch.device, engine_sizes(launch.device) | own | settings))
        pid, deadline = child(run_in_background, ["serve", str(model), *flags]), time.monotonic() + PATIENCE
        while not self.is_up():
            if child(os.waitpid, pid, os.WNOHANG)[0] or time.monotonic() > deadline:
                raise ChildError(f"vllm serve did not start:\n{child.log[-6000:]}")
            time.sleep(0.2)
        self.post("/collective_rpc", method="watch")

    def is_up(self):
        try:
            return DIRECT.open(f"http://127.0.0.1:{self.port}/health", timeout=5).status == 200
        except OSError:
            return False

    def post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", json.dumps(body).encode(), headers)
        with DIRECT.open(request, timeout=PATIENCE) as response:
            return json.loads(response.read() or "null")

    def generate(self, prompts, tokens):
        def number(token):
            return int(token.removeprefix("token_id:"))

        texts = [" ".join(map(str, prompt)) for prompt in prompts]
        wanted = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": LARGEST}
        choices = self.post("/v1/completions", prompt=texts, **wanted)["choices"]
        answers = [
            {
                "tokens": list(map(number, one["tokens"])),
                "largest": [list(map(number, step))[:LARGEST] for step in one["top_logprobs"]],
                "logits": [list(step.values())[:LARGEST] for step in one["top_logprobs"]],
            }
            for one in (choice["logprobs"] for choice in choices)
        ]
        return answers, self.post("/collective_rpc", method="report")["results"]
