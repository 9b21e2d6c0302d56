import ast
import hashlib
import sys
from importlib import import_module
from pathlib import Path

import pytest

from burnish.release.shipped_code import is_known, shipped_modules, shipped_source

ALLOWED = {"torch", "torchvision", "transformers", "PIL", "numpy", *sys.stdlib_module_names}


@pytest.mark.parametrize("name", shipped_modules())
def test_a_shipped_file_is_on_the_list_and_needs_no_burnish(name):
    module = import_module(name)
    source = shipped_source(module)
    line = f"{hashlib.sha256(source).hexdigest()}  {Path(module.__file__).name}"
    assert is_known(source), f"add this line to release/shipped_hashes.txt, and keep the others:\n{line}"
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            assert {name.partition(".")[0] for name in names} <= ALLOWED
