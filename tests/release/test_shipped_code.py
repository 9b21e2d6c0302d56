import ast
import hashlib
import sys

import pytest

from burnish.release.shipped_code import is_known, shipped_modules, shipped_source

WITH_TORCH = {"torch", "torchvision", "transformers", "sentence_transformers"}
WITH_ONNX = {"onnxruntime", "tokenizers"}


@pytest.mark.parametrize("name", shipped_modules())
def test_a_shipped_file_is_on_the_list_and_needs_no_burnish(name):
    source = shipped_source(name)
    line = f"{hashlib.sha256(source).hexdigest()}  {name.rpartition('.')[2]}.py"
    allowed = {"PIL", "numpy", *sys.stdlib_module_names, *(WITH_ONNX if ".runtimes." in name else WITH_TORCH)}
    assert is_known(source), f"add this line to release/shipped_hashes.txt, and keep the others:\n{line}"
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            assert {name.partition(".")[0] for name in names} <= allowed
