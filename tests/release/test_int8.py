"""Rounding to int8, and the checks that can fail it."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors.torch import save_file

import burnish
from burnish.cli import main
from burnish.release import onnx_int8
from burnish.release.onnx_int8 import OnnxQuantiser
from burnish.runtimes.graph import Graph
from tests.release.sources import lab, photo


def write_graph(path, outlier=1.0):
    """A table that is also the head, around a Gemm and a MatMul, with one channel `outlier` times larger between."""
    random = np.random.default_rng(0)
    shapes = {"table": (300, 64), "first": (96, 64), "bias": (96,), "second": (96, 64)}
    tensors = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    tensors["first"][5] *= outlier
    tensors["second"][5] /= outlier
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["a"], "lookup"),
        helper.make_node("Gemm", ["a", "first", "bias"], ["b"], "up", transB=1),
        helper.make_node("MatMul", ["b", "second"], ["c"], "down"),
        helper.make_node("Transpose", ["table"], ["head"], "turn", perm=[1, 0]),
        helper.make_node("MatMul", ["c", "head"], ["out"], "project"),
    ]
    ends = [[helper.make_tensor_value_info("ids", TensorProto.INT64, ["n"])]]
    ends.append([helper.make_tensor_value_info("out", TensorProto.FLOAT, ["n", 300])])
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(v, name) for name, v in tensors.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)
    return ((tensors["table"][:40] @ tensors["first"].T + tensors["bias"]) @ tensors["second"]) @ tensors["table"].T


def attempts(folder):
    return OnnxQuantiser({"model.onnx": {"ids": torch.arange(40, 90)}}, ()).attempts(folder)


def error(folder, exact):
    return np.linalg.norm(Graph(folder / "model.onnx", 1)(ids=np.arange(40))["out"] - exact) / np.linalg.norm(exact)


def test_a_graph_shrinks_to_standard_operators_that_cannot_saturate(tmp_path):
    exact, file = write_graph(tmp_path / "model.onnx"), tmp_path / "model.onnx"
    size, kept = file.stat().st_size, next(attempts(tmp_path))
    assert (kept.products, kept.weights) == ([], [])
    assert file.stat().st_size < 0.3 * size and 0 < error(tmp_path, exact) < 0.04

    model = onnx.load(file)
    onnx.checker.check_model(model, full_check=True)
    [plain] = ReferenceEvaluator(model).run(None, {"ids": np.arange(40)})
    assert np.linalg.norm(plain - exact) < 0.04 * np.linalg.norm(exact)
    rounded = [numpy_helper.to_array(each) for each in model.graph.initializer if each.data_type == TensorProto.INT8]
    assert 2 * 255 * max(int(np.abs(each).max()) for each in rounded) < 2**15  # as AVX2 adds its products


def test_the_layer_that_reads_an_outlying_channel_is_found(tmp_path):
    exact = write_graph(tmp_path / "model.onnx", outlier=100)
    tries = attempts(tmp_path)
    next(tries)
    assert error(tmp_path, exact) > 0.1
    kept = next(each for each in tries if each.weights)
    assert (kept.products, kept.weights) == ([], ["model: down"]) and error(tmp_path, exact) < 0.04


def test_an_image_gets_the_same_result_in_any_company(exported):
    model, images = burnish.load(exported("classify", "onnx", "int8")), [photo(30, 40), photo(64, 20), photo(32, 32)]
    np.testing.assert_array_equal(model.embed(images)[1:2], model.embed(images[1:2]))


@pytest.mark.slow
def test_a_vit_with_an_outlying_channel_keeps_its_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.release.int8._MOST_RELATIVE_ERROR", 0.06)  # random weights hardly need their MLPs
    state = lab().flat()
    for block in ("blocks.0", "blocks.1"):
        state[f"{block}.mlp.fc2.weight"] *= 30  # so that these branches matter
        state[f"{block}.norm2.weight"][3] *= 1000
        state[f"{block}.mlp.fc1.weight"][:, 3] /= 1000
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, tmp_path / "flat.safetensors")
    made = burnish.export(tmp_path / "flat.safetensors", tmp_path / "int8", format="onnx", dtype="int8")
    assert any("blocks.0.mlp.w1" in name for name in made.int8.float_weights)
    assert made.lines()[-1] == "Verified, but not on its task."


def test_a_loss_on_the_task_fails_with_both_figures_and_leaves_no_release(trained, tmp_path, monkeypatch, capsys):
    def reversed_classes(layer, how):
        rounded, scale = right(layer, how)
        return (-rounded if 3 in rounded.shape else rounded), scale

    right = onnx_int8._Layer.rounded
    monkeypatch.setattr(onnx_int8._Layer, "rounded", reversed_classes)
    monkeypatch.setattr(onnx_int8, "_MOST_ERRORS", (np.inf,))
    monkeypatch.setattr(onnx_int8, "_FEWEST_WEIGHTS", 32)
    run = trained("classify")
    assert main(["release", str(run.path), "--out", str(tmp_path / "out"), "--format", "onnx", "--dtype", "int8"]) == 1
    assert f"points lost, from {run.summary['after']['accuracy']:.1f} to" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["out-failed"]
    assert not burnish.verify(tmp_path / "out-failed").passed


def test_verify_fails_other_weights_and_names_both_cpus(exported, tmp_path):
    folder = shutil.copytree(exported("classify", "onnx", "int8"), tmp_path / "int8")
    model, manifest = onnx.load(folder / "model.onnx"), json.loads((folder / "burnish.json").read_text())
    for tensor in (each for each in model.graph.initializer if each.name.endswith(".int8")):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).clip(-8, 8), tensor.name))
    onnx.save(model, folder / "model.onnx")
    del manifest["files"]["model.onnx"]
    manifest["int8"]["instruction_set"] = "an abacus"
    (folder / "burnish.json").write_text(json.dumps(manifest))
    result = burnish.verify(folder)
    assert not result.passed and "was made on one with an abacus" in "\n".join(result.lines())


def test_verify_measures_the_task_again_beside_the_run(trained, exported):
    folder = exported("seq2seq", "ctranslate2", "int8")
    assert "--against" in burnish.verify(folder).not_checked
    again = burnish.verify(folder, against=trained("seq2seq").path)
    assert again.passed and not again.not_checked and "chrf, in int8" in [row.name for row in again.rows]


def test_precision_int8_converts_once_and_says_what_was_not_checked(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path))
    release = shutil.copytree(trained("seq2seq").path / "release", tmp_path / "alone")
    words = ["generate", str(release), "boats with age under 3", "--precision", "int8"]
    printed = [(main(words), capsys.readouterr()) for _ in range(2)]
    assert [(code, "Converting" in text.err, "not checked" in text.err) for code, text in printed] == [
        (0, True, True),
        (0, False, True),
    ]
    next(tmp_path.glob("burnish/int8/*/model.bin")).write_bytes(b"damaged")
    assert main(words) == 0 and capsys.readouterr().out == printed[0][1].out
    assert main(["cache", "--clear"]) == 0 and not list(tmp_path.glob("burnish/int8/*"))
