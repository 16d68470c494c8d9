"""Times the same llama.cpp with its own CUDA backend and with Kukri's, in one run."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from models import HERE, Test, choices, model_file, output
from sides import log
from tables import line, table

MODELS = {
    "8b": ("llama-3.1-8b", "q4_k_m"),
    "30b": ("qwen3-30b-a3b", "q4_k_m"),
    "gpt-oss": ("gpt-oss-20b", "q8_0"),
    "qwen3.5": ("qwen3.5-9b", "q4_k_m"),
    "gemma3": ("gemma-3-4b", "q4_k_m"),
}
REPETITIONS = {"decode": 2, "prompt": 3, "fresh": 3, "verify": 15, "slots": 15}


@dataclass(frozen=True)
class Row:
    """The floor and the goal are speedups."""

    model: str
    kind: str
    tokens: int
    depth: int = 0
    micro_batch: int = 512
    floor: float | None = None
    goal: float | None = None

    def test(self) -> str:
        sizes = f"{self.tokens},{self.depth},{self.micro_batch}"
        return f"{self.kind},{sizes},0,{REPETITIONS[self.kind]}"

    def cells(self, stock: float, kukri: float) -> list[str]:
        test = Test(self.kind, self.tokens, self.depth)
        name = f"{self.model}: {test}" + f", `-ub {self.micro_batch}`" * (self.micro_batch != 512)
        values = [test.shown(stock), test.shown(kukri)]
        return line(name, values, stock / kukri, self.floor, self.goal)


def basics(model: str, decode: tuple[float, float], prompt: tuple[float, float]) -> list[Row]:
    return [Row(model, "decode", 128, 0, 512, *decode), Row(model, "prompt", 4096, 0, 512, *prompt)]


ROWS = [
    *basics("8b", (1.5, 2), (2.7, 3.5)),
    Row("8b", "prompt", 4096, 0, 2048, 2.7, 3.5),
    *(Row("8b", "fresh", tokens) for tokens in (64, 4096)),
    Row("8b", "verify", 1, 1024),
    *(Row("8b", "verify", tokens, 1024, 512, 2.2, 3) for tokens in (4, 8, 16, 64, 256)),
    *(Row("8b", "slots", slots, 256, 512, 2.2, 3) for slots in (8, 32)),
    *(row for model in list(MODELS)[1:] for row in basics(model, (1.3, 2), (1.3, 2))),
]


def milliseconds(command: Sequence[str], **variables: str) -> list[float]:
    return [float(word) for word in output(command, **variables).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    release = HERE.parent / "target/release"
    parser.add_argument("--models", type=choices(list(MODELS)), default=list(MODELS))
    parser.add_argument("--kukri", type=Path, default=release / "kukri")
    parser.add_argument("--plugin", type=Path, default=release / "libggml_kukri.so")
    parser.add_argument("--folder", type=Path, default=HERE / "peers", help="prepare.py's")
    parser.add_argument("--files", type=Path, help="a folder that keeps the models' 45 GB")
    args = parser.parse_args()
    llama = args.folder.resolve() / "llama/llama_model"
    build = "cargo build --release --workspace"
    for file, cure in (args.kukri, build), (args.plugin, build), (llama, "prepare.py llama"):
        if not file.exists():
            parser.error(f"{file} is missing: run `{cure}`")

    lines: list[list[str]] = []
    failed = False
    for model in args.models:
        (name, mix), rows = MODELS[model], [row for row in ROWS if row.model == model]
        try:
            with model_file(args.kukri.resolve(), name, mix, args.files) as file:
                command = [str(llama), str(file), *(row.test() for row in rows)]
                stock = milliseconds(command)
                kukri = milliseconds(command, GGML_BACKEND_PATH=str(args.plugin.resolve()))
        except subprocess.CalledProcessError as error:
            log(f"Failed: {error}")
            failed = True
            continue
        for row, *times in zip(rows, stock, kukri, strict=True):
            lines.append(row.cells(*times))
            log(" | ".join(lines[-1]))
    print(table(["", "Stock CUDA", "Kukri", "Gain", "Floor", "Goal", "Meets"], lines))
    sys.exit(failed)


if __name__ == "__main__":
    main()
