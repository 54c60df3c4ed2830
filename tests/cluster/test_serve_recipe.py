import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from clusters import finish, wait_until

import tilework as tw

RECIPE = Path(__file__).parents[2] / "examples" / "ray_serve.py"
MESSAGES = [{"role": "user", "content": "Why?"}]


@pytest.mark.slow
def test_replicas_on_ray_serve_answer_as_the_model_does_and_one_is_replaced(cluster, llama):
    expected = tw.llm.load(llama).generate(MESSAGES, max_tokens=12).text
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    request = {"model": str(llama), "messages": MESSAGES, "max_tokens": 12, "temperature": 0}

    def ask(_=None):
        try:
            return client.chat.completions.create(**request).choices[0].message.content
        except openai.APIError:
            return None

    def replicas():
        return cluster.actors("ServeReplica")

    process = cluster.start(sys.executable, RECIPE, llama, "--port", port)
    try:
        wait_until(lambda: ask() is not None and len(replicas()) == 2, process)
        assert list(ThreadPoolExecutor(8).map(ask, range(16))) == [expected] * 16
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(x.choices[0].delta.content or "" for x in chunks) == expected

        (victim := replicas()[0]).kill()
        wait_until(lambda: victim not in replicas() and len(replicas()) == 2, process)
        wait_until(lambda: ask() == expected, process)
    finally:
        process.send_signal(signal.SIGINT)
        finish(process)
    wait_until(lambda: not replicas())
