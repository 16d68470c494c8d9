"""Keeps a llama-server busy on loopback, and checks that its memory stays flat.

    soak.py -- llama-server -m MODEL --device KUKRI0 ...

With --exhaust it then takes all the free memory of the first GPU, which the server must survive.
"""

import argparse
import ctypes
import json
import random
import socket
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

CLIENTS = 4
LONGEST_PROMPT = 700
# Of the last quarter's mean over the quarter before. The first half compiles and records.
MOST_GROWTH = 1.02


class Server:
    def __init__(self, command):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(self.port)])

    def call(self, path, body=None):
        data = body and json.dumps(body).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/{path}", data, 120) as reply:
            return json.load(reply)

    def await_health(self):
        while self.process.poll() is None:
            try:
                return self.call("health")
            except urllib.error.URLError:
                time.sleep(0.2)
        raise SystemExit("the server did not start")

    def complete(self, draws, length):
        prompt = [draws.randrange(256) for _ in range(length)]
        body = {"prompt": prompt, "n_predict": 24, "temperature": 0, "ignore_eos": True}
        # Random weights make bytes that are no text, which the server's parser would refuse.
        body["logit_bias"] = [[byte, False] for byte in range(128, 256)]
        timings = self.call("completion", body)["timings"]
        assert timings["predicted_n"] == body["n_predict"], timings
        return timings

    def mebibytes(self, has_gpu):
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        if not has_gpu:
            return [pages // 256]
        query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        lines = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
        return [pages // 256, dict(map(int, line.split(",")) for line in lines)[self.process.pid]]


def soak(server, seconds, has_gpu):
    end = time.monotonic() + seconds

    def client(seed):
        draws, answers = random.Random(seed), []
        while time.monotonic() < end:
            answers.append(server.complete(draws, draws.randrange(1, LONGEST_PROMPT)))
        return answers

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients, samples = [pool.submit(client, seed) for seed in range(CLIENTS)], []
        for _ in range(40):
            time.sleep(seconds / 40)
            samples.append(server.mebibytes(has_gpu))
    answers = [answer for client in clients for answer in client.result()]
    drafted = sum(answer.get("draft_n", 0) for answer in answers)
    print(f"{len(answers)} answers, {drafted} drafted tokens")
    growths = []
    for place, sizes in zip(("host", "GPU"), zip(*samples, strict=True), strict=False):
        quarters = [round(statistics.mean(sizes[at : at + 10])) for at in range(0, 40, 10)]
        print(f"MiB on the {place}, in each quarter of the time: {quarters}", flush=True)
        growths.append(quarters[3] / quarters[2])
    assert max(growths) <= MOST_GROWTH, samples


@contextmanager
def all_gpu_memory():
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    for power in range(36, 19, -1):
        while cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(1 << power)) == 0:
            pass
    yield
    cuda.cuCtxDestroy_v2(context)


def exhaust(server):
    draws = random.Random(0)
    server.complete(draws, 3)
    with all_gpu_memory():
        try:
            server.complete(draws, 2 * LONGEST_PROMPT)
            print("With no free memory, the server still answered")
        except urllib.error.HTTPError as error:
            print(f"With no free memory: {error.read().decode()}")
    server.complete(draws, 2 * LONGEST_PROMPT)
    print("With memory again, it answered")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=480)
    parser.add_argument("--cpu", action="store_true", help="the device is the CPU")
    parser.add_argument("--exhaust", action="store_true")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    server = Server(args.command)
    try:
        server.await_health()
        if args.seconds:
            soak(server, args.seconds, not args.cpu)
        if args.exhaust:
            exhaust(server)
    finally:
        server.process.terminate()
        server.process.wait()


if __name__ == "__main__":
    main()
