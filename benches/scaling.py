"""Shows how time and memory grow at ten times the usual context, batch and count of tensors.

Needs Linux, gguf and `cargo build --release`.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
from models import HERE, output
from tables import ratio, table

# Seconds, and peak MiB: a product's operands and scratch, or else the host's resident memory.
Cost = tuple[float, float]


def deepen(source: Path, layers: int) -> Path:
    """A copy of a Llama that has its first layer so many times."""
    reader, target = gguf.GGUFReader(source), source.with_stem(f"layers-{layers}")
    writer = gguf.GGUFWriter(target, "llama")
    for key, field in reader.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            value = layers if key == "llama.block_count" else field.contents()
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        copies = range(layers if tensor.name.startswith("blk.0.") else "blk." not in tensor.name)
        for layer in copies:
            name = tensor.name.replace("blk.0.", f"blk.{layer}.")
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def cost(command: list[str], field: str | None, unit: float) -> Cost:
    """The time is a `field` of the first row, or else the whole process's."""
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen([*command, "-o", "json"], stdout=subprocess.PIPE) as process:
        # The peak that `wait4` reports would include this script's own.
        while process.poll() is None:
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(found[1]) / 1024 if found else peak
            time.sleep(0.002)
        row = json.loads(process.communicate()[0])[0]
    return row[field] * unit if field else time.perf_counter() - start, row.get("peak_mib", peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kukri", default=str(HERE.parent / "target/release/kukri"))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    def bench(words: str, *more: Path, field: str | None = None, unit: float = 1e-3) -> Cost:
        command = [args.kukri, "bench", *words.split(), *map(str, more), "--device", args.device]
        return min(cost(command, field, unit) for _ in range(3))

    with tempfile.TemporaryDirectory() as scratch:
        small = Path(scratch) / "small.gguf"
        output([args.kukri, "synth", "llama-3.1-8b", "--small", "-o", str(small)])
        jobs: list[tuple[str, int, Callable[[int], Cost]]] = [
            (
                "Layers to load, record and run",
                32,
                lambda n: bench("model -p 4 -n 1 -r 1 -m", deepen(small, n)),
            ),
            (
                "Context of 8 decoded tokens",
                4096,
                lambda n: bench(f"model -p 0 -n 8 -d {n} -m", small, field="median_ms"),
            ),
            (
                "Tokens of a product, 4096 x 4096",
                512,
                lambda n: bench(
                    f"gemm --type q4_k --shapes 4096x4096 --m {n}", field="microseconds", unit=1e-6
                ),
            ),
        ]
        lines = []
        for name, size, job in jobs:
            (short, memory), (long, long_memory) = job(size), job(10 * size)
            times = f"{1e3 * short:.3g}; {1e3 * long:.4g}"
            memories = f"{memory:.0f}; {long_memory:.0f}"
            growths = ratio(long / short), ratio(long_memory / memory)
            lines.append([f"{name}: {size}; {10 * size}", times, growths[0], memories, growths[1]])
    print(table([args.device, "ms", "Growth", "Peak MiB", "Growth"], lines))


if __name__ == "__main__":
    main()
