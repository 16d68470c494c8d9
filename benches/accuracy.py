"""Checks a real model against transformers, and its GGUF files against llama.cpp."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import tokenizers
import torch
import transformers
from prepare import LLAMA_CPP_PYTHON
from sides import log
from tables import table

HERE = Path(__file__).resolve().parent
TYPES = ("Q8_0", "Q4_K_M", "IQ4_XS")
LOGIT_TOKENS = 256
# Of the worst token's relative error; a GPU multiplies in f16.
LOGIT_BOUNDS = {"cpu": 1e-4, "cuda:0": 1e-2}
PERPLEXITY_BOUND = 1.005

# What was checked, the peer's figure, Kukri's, and whether it passed.
Check = tuple[str, str, str, bool]


def run(*command: object) -> str:
    """Standard output, and then standard error."""
    log(" ".join(map(str, command)))
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        sys.exit(f"{done.stderr}{command[0]} failed")
    return done.stdout + done.stderr


def token_list(text: str) -> list[int]:
    return list(json.loads(text.splitlines()[0]))


def number_after(label: str, text: str) -> float:
    return float(re.findall(rf"{label}([\d.]+)", text)[-1])


def same_tokens(name: str, theirs: list[int], ours: list[int]) -> Check:
    return f"{name}: token ids", f"{len(theirs)} ids", f"{len(ours)} ids", theirs == ours


def against_transformers(args: argparse.Namespace, folder: Path, work: Path) -> Iterator[Check]:
    example, output = args.target / "examples/logits", work / "logits"
    tokens = token_list(run(example, folder, args.text, LOGIT_TOKENS, output))
    # transformers 5 would put its own idea of the tokenizer's class in place of the file's.
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    yield same_tokens("safetensors", tokenizer.encode(args.text.read_bytes().decode()).ids, tokens)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens[:LOGIT_TOKENS]])).logits[0]
    logits = torch.frombuffer(bytearray(output.read_bytes()), dtype=torch.float32)
    errors = (logits.view_as(expected) - expected).norm(dim=1) / expected.norm(dim=1)
    device = json.loads(run(args.target / "kukri", "devices", "-o", "json"))[0]["device"]
    worst = float(errors.max())
    yield f"safetensors: logits on {device}", "", f"{worst:.1e} off", worst <= LOGIT_BOUNDS[device]


def against_llama_cpp(args: argparse.Namespace, folder: Path, work: Path) -> Iterator[Check]:
    dense, kukri = work / "F16.gguf", args.target / "kukri"
    if not dense.exists():
        converter = args.source / "convert_hf_to_gguf.py"
        run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", dense)
    text = ["-f", args.text, "--no-escape"]
    window = ["-c", 512, "--chunks", args.chunks]
    for name in args.types.split(","):
        file = work / f"{name}.gguf"
        if not file.exists():
            run(args.tools / "llama-quantize", dense, file, name)
        tokens = token_list(run(args.tools / "llama-tokenize", "-m", file, "--ids", *text))
        ours = token_list(run(args.target / "examples/logits", file, args.text))
        yield same_tokens(name, tokens, ours)

        report = run(args.tools / "llama-perplexity", "-m", file, *text, *window)
        theirs = number_after("Final estimate: PPL = ", report)
        own = number_after("perplexity: ", run(kukri, "perplexity", "-m", file, *text[:2], *window))
        shown = f"{own:.4f} ({own / theirs - 1:+.2%})"
        yield f"{name}: perplexity", f"{theirs:.4f}", shown, own <= theirs * PERPLEXITY_BOUND


def main() -> None:
    source = HERE / f"peers/build/llama_cpp_python-{LLAMA_CPP_PYTHON}/vendor/llama.cpp"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="some thousands of tokens, in UTF-8")
    parser.add_argument("--tools", type=Path, required=True, help="llama.cpp's programs' folder")
    parser.add_argument(
        "--source", type=Path, default=source, help="llama.cpp's, with its converter"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub")
    parser.add_argument("--types", default=",".join(TYPES), help="llama-quantize's")
    parser.add_argument("--chunks", type=int, default=16, help="windows of 512 tokens")
    parser.add_argument("--target", type=Path, default=HERE.parent / "target/release")
    parser.add_argument("--files", type=Path, help="a folder that keeps the GGUF files")
    args = parser.parse_args()

    wanted = ["*.safetensors", "*.json", "*.jinja"]
    folder = Path(huggingface_hub.snapshot_download(args.model, allow_patterns=wanted))
    with tempfile.TemporaryDirectory() as scratch:
        work = args.files or Path(scratch)
        checks = [*against_transformers(args, folder, work), *against_llama_cpp(args, folder, work)]
    lines = [[*cells, "yes" if passed else "NO"] for *cells, passed in checks]
    print(table(["Check", "Peer", "Kukri", "Passed"], ([*map(str, line)] for line in lines)))
    sys.exit(not all(passed for *_, passed in checks))


if __name__ == "__main__":
    main()
