import ast
import inspect
import os
import re
import runpy
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from kukri import _native
from support import CRATES


def parameters(function):
    return [it.arg for it in function.args.args + function.args.kwonlyargs]


def test_the_stubs_name_every_function_and_parameter():
    stubs = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text()).body
    stated = {it.name: parameters(it) for it in stubs if isinstance(it, ast.FunctionDef)}
    functions = inspect.getmembers(_native, inspect.isbuiltin)
    assert stated == {name: list(inspect.signature(it).parameters) for name, it in functions}


def test_pip_s_nvrtc_is_found_with_no_setting():
    wheels = [it for it in distributions() if re.match("nvidia.cuda.nvrtc", it.name)]
    if not wheels:
        pytest.skip("pip has installed no NVRTC")
    program = "import kukri; print(*kukri.nvrtc_version(), sep='.', end='.')"
    bare = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    found = subprocess.check_output([sys.executable, "-c", program], env=bare, text=True)
    assert any(wheel.version.startswith(found) for wheel in wheels)


def test_the_manual_s_examples_run():
    manual = (CRATES.parent / "docs/python.md").read_text()
    for example in re.findall("```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names := {})
        assert names["y"].any()


def test_the_lora_example_learns(capsys):
    runpy.run_path(CRATES / "python/examples/lora.py")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 4
