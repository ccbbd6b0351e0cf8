"""The servers of llama.cpp and of its fork, timed by their own counters, so HTTP costs nothing."""

import json
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter, sleep
from urllib.request import ProxyHandler, Request, build_opener

from .base import PLAIN, Engine, Timing, read_into_page_cache

# The best speculative settings known for this pair on two cores.
SETTINGS = {
    "llama.cpp": {
        PLAIN: "",
        "lookup": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 "
        "--spec-ngram-simple-size-m 3",
        "draft": "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6 "
        "--spec-draft-threads {threads} --spec-draft-model",
    },
    "ik_llama.cpp": {
        PLAIN: "-rtr --chat-template chatml",
        "draft": "-rtr --chat-template chatml --spec-type draft:n_max=3,p_min=0.0 --model-draft",
    },
}
_DIRECT = build_opener(ProxyHandler({}))


class LlamaServer(Engine):
    def __init__(
        self,
        stack: ExitStack,
        name: str,
        setting: str,
        threads: int,
        context: int,
        binary: Path,
        target: Path,
        draft: Path | None,
    ) -> None:
        self.name, self.settings = name, (setting,)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        flags = f"--port {port} -t {threads} -c {context} -np 1 --cache-ram 0 "
        flags += SETTINGS[name][setting].format(threads=threads)
        command = [str(binary), "-m", str(target), *flags.split()]
        if setting == "draft":
            command.append(str(draft))
        read_into_page_cache(target, draft)
        began = perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        stack.enter_context(process)
        stack.callback(process.terminate)
        while not self._is_ready():
            if process.poll() is not None:
                raise SystemExit(f"this failed: {' '.join(command)}")
            sleep(0.02)
        self.load_seconds, self.process_id = perf_counter() - began, process.pid

    def generate(self, setting: str, prompt: list[int], max_tokens: int) -> Timing:
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "top_k": 1}
        body |= {"cache_prompt": False, "return_tokens": True}
        request = Request(f"{self._url}/completion", json.dumps(body).encode())
        with _DIRECT.open(request) as response:
            answer = json.load(response)
        times = answer["timings"]
        prefill = (times["prompt_n"], times["prompt_ms"] / 1e3)
        # Its count includes the token that prefill gave, which is in its favour.
        ids = answer.get("tokens") or list(answer["content"].encode())  # the fork gives only text
        return Timing(ids, *prefill, times["predicted_n"], times["predicted_ms"] / 1e3)

    def _is_ready(self) -> bool:
        try:
            _DIRECT.open(f"{self._url}/health").close()
        except OSError:
            return False
        return True
