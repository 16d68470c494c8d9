"""Times an 8B model through Vulkan in Kukri and in llama.cpp, on the same file and in one run."""

import argparse
from pathlib import Path
from statistics import geometric_mean

from models import HERE, Row, Sides, Test, model_file, speed_line, verify
from tables import line, table

DRAFTS = [verify("8b", tokens) for tokens in (2, 4, 8, 16, 32, 64)]
ROWS = [
    Row("8b", "decode", Test("decode", 128), 1, 1.5),
    Row("8b", "prompt", Test("prompt", 512), 0.8, 1.3),
    verify("8b", 1),
    *DRAFTS,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kukri", type=Path, default=HERE.parent / "target/release/kukri")
    parser.add_argument("--folder", type=Path, default=HERE / "peers", help="prepare.py's")
    parser.add_argument("--files", type=Path, help="a folder that keeps the model's 5 GB")
    args = parser.parse_args()
    kukri, llama = args.kukri.resolve(), args.folder.resolve() / "vulkan/llama_model"
    build = "cargo build --release --features vulkan"
    for program, cure in (kukri, build), (llama, "prepare.py vulkan"):
        if not program.exists():
            parser.error(f"{program} is missing: run `{cure}`")

    with model_file(kukri, "llama-3.1-8b", "q4_k_m", args.files) as file:
        sides, tests = Sides(kukri, llama, "8b", file, "vulkan"), [row.test for row in ROWS]
        theirs, ours = sides.llama_times(tests), sides.kukri_times(tests)
    lines = [speed_line(row, theirs, ours) for row in ROWS]
    gain = geometric_mean(theirs[row.test] / ours[row.test] for row in DRAFTS)
    lines.append(line("8b: verifying 2 to 64, geometric mean", ["-", "-"], gain, 1.2, 2))
    print(table(["Q4_K_M", "llama.cpp", "Kukri", "Gain", "Floor", "Goal", "Meets"], lines))


if __name__ == "__main__":
    main()
