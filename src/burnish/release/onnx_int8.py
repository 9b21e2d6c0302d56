"""ONNX graphs with int8 weights. Where it does no harm, the products are in int8 too."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from burnish.release.onnx_file import save_onnx
from burnish.release.package import KeptInFloat
from burnish.runtimes.graph import Graph, open_session

Treatment = Literal["products", "weights", "none"]

_FEWEST_WEIGHTS = 256
# Without VNNI a CPU adds two products in 16 bits. 2 x 255 x 64 fits, and 2 x 255 x 127 would saturate.
_LEVELS = {"products": 64, "weights": 127}
_MOST_ERRORS = (np.inf, 0.1, 0.05, 0.03, 0.02, 0.012)
_ROWS_MEASURED = 512


@dataclass
class OnnxQuantiser:
    samples: Mapping[str, Mapping[str, Tensor]]
    """For each graph's file, inputs like those that it will meet."""
    outputs: tuple[str, ...]

    def attempts(self, folder: Path) -> Iterator[KeptInFloat]:
        """All in int8 first. Then, with ever less error allowed, a layer that passes it stays in float."""
        graphs = {name: _FloatGraph(folder / name, self._feed(name)) for name in self.samples}
        earlier = None
        for most in _MOST_ERRORS:
            plans = {name: graph.plan(most) for name, graph in graphs.items()}
            chosen = [(layer, plans[name][layer.name]) for name in graphs for layer in graphs[name].layers]
            if 2 * sum(layer.weight.size for layer, how in chosen if how == "none") > sum(
                layer.weight.size for layer, _ in chosen
            ):
                return  # it would no longer be an int8 model
            if plans != earlier:
                for name, graph in graphs.items():
                    save_onnx(graph.rewritten(plans[name]), folder / name)
                yield KeptInFloat(
                    products=[layer.name for layer, how in chosen if how == "weights" and layer.is_product],
                    weights=[layer.name for layer, how in chosen if how == "none"],
                )
            earlier = plans

    def seconds(self, folder: Path) -> float:
        """One input through each graph."""
        total = 0.0
        for name in self.samples:
            graph, times = Graph(folder / name, torch.get_num_threads()), []
            for _ in range(6):
                started = time.perf_counter()
                graph(**{key: values[:1] for key, values in self._feed(name).items()})
                times.append(time.perf_counter() - started)
            total += min(times)
        return total

    def _feed(self, name: str) -> dict[str, np.ndarray]:
        return {key: tensor.numpy() for key, tensor in self.samples[name].items()}


@dataclass
class _Layer:
    node: Any
    name: str
    tensor: str
    weight: np.ndarray
    axis: int
    """Each slice along it has a scale of its own: an output channel, or a row of a table."""

    @property
    def is_product(self) -> bool:
        return self.node.op_type in ("MatMul", "Gemm")

    def rounded(self, how: Treatment) -> tuple[np.ndarray, np.ndarray]:
        others = tuple(axis for axis in range(self.weight.ndim) if axis != self.axis)
        scale = np.abs(self.weight).max(axis=others, keepdims=True).clip(1e-30) / _LEVELS[how]
        return np.rint(self.weight / scale).astype(np.int8), scale.astype(np.float32)

    def error(self, how: Treatment, inputs: np.ndarray | None) -> float:
        """The mean relative error of the layer's output rows, or for a table or a convolution, of its weights."""
        weight = np.multiply(*self.rounded(how))
        if inputs is None:
            exact, found = (np.moveaxis(w, self.axis, 0).reshape(w.shape[self.axis], -1) for w in (self.weight, weight))
        else:
            rows = inputs.reshape(-1, inputs.shape[-1])
            step = max(float(rows.max(initial=0) - rows.min(initial=0)) / 255, 1e-30)
            rows = rows[:: 1 + len(rows) // _ROWS_MEASURED]
            exact = rows @ np.moveaxis(self.weight, self.axis, 1)
            found = (np.rint(rows / step) * step if how == "products" else rows) @ np.moveaxis(weight, self.axis, 1)
        return float(np.mean(np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1).clip(1e-30)))


class _FloatGraph:
    def __init__(self, path: Path, sample: dict[str, np.ndarray]) -> None:
        import onnx

        self._path, self._model, self._sample = path, onnx.load(path), sample
        self.layers = list(_layers(self._model.graph, path.stem))

    def plan(self, most_error: float) -> dict[str, Treatment]:
        if most_error == np.inf:
            return {layer.name: "products" if layer.is_product else "weights" for layer in self.layers}
        return {
            name: next((how for how, error in errors.items() if error <= most_error), "none")
            for name, errors in self._errors.items()
        }

    @cached_property
    def _errors(self) -> dict[str, dict[Treatment, float]]:
        import onnx

        names = list(dict.fromkeys(layer.node.input[0] for layer in self.layers if layer.is_product))
        opened = self.rewritten(dict.fromkeys((layer.name for layer in self.layers), "none"))
        there = {value.name for value in (*opened.graph.output, *opened.graph.input)}
        opened.graph.output.extend(onnx.helper.make_empty_tensor_value_info(n) for n in names if n not in there)
        with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            save_onnx(opened, Path(folder, self._path.name))
            session = open_session(Path(folder, self._path.name), torch.get_num_threads())
        seen = self._sample | dict(zip((o.name for o in session.get_outputs()), session.run(None, self._sample)))
        return {
            layer.name: {how: layer.error(how, seen[layer.node.input[0]]) for how in ("products", "weights")}
            if layer.is_product
            else {"weights": layer.error("weights", None)}
            for layer in self.layers
        }

    def rewritten(self, plan: Mapping[str, Treatment]) -> Any:
        import onnx

        old, new = self._model.graph, _Nodes()
        layers = {layer.node.output[0]: layer for layer in self.layers if plan[layer.name] != "none"}
        # A tied table is stored once, in the levels that its product can take.
        multiplied = {layer.tensor for layer in layers.values() if plan[layer.name] == "products"}
        for node in old.node:
            if (layer := layers.get(node.output[0])) is None:
                new.nodes.append(node)
            else:
                new.add_layer(layer, plan[layer.name], "products" if layer.tensor in multiplied else "weights")
        nodes, needed = _needed(new.nodes, {output.name for output in old.output})
        tensors = [tensor for tensor in (*old.initializer, *new.tensors.values()) if tensor.name in needed]
        shapes = [value for value in old.value_info if value.name in needed]
        graph = onnx.helper.make_graph(nodes, old.name, old.input, old.output, tensors, value_info=shapes)
        return onnx.helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)


def _layers(graph: Any, graph_name: str) -> Iterator[_Layer]:
    import onnx

    tensors = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    turned = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Transpose"}
    for node in graph.node:
        options = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
        if node.op_type in ("MatMul", "Gemm") and is_plain:
            tensor = turned.get(node.input[1], node.input[1])
            axis = int((node.input[1] in turned) == bool(options.get("transB")))
        elif node.op_type == "Conv" or (node.op_type == "Gather" and not options.get("axis")):
            tensor, axis = node.input[node.op_type == "Conv"], 0
        else:
            continue
        shape = tensors[tensor].dims if tensor in tensors else ()
        if np.prod(shape) >= _FEWEST_WEIGHTS and (len(shape) == 2 or node.op_type == "Conv"):
            name = f"{graph_name}: {node.name}"
            yield _Layer(node, name, tensor, onnx.numpy_helper.to_array(tensors[tensor]), axis)


class _Nodes:
    """Standard operators only, in the patterns that ONNX Runtime fuses."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.tensors: dict[str, Any] = {}

    def add_layer(self, layer: _Layer, how: Treatment, levels: Treatment) -> None:
        node, (rounded, scale), name = layer.node, layer.rounded(levels), f"{layer.tensor}.{layer.axis}"
        weight, scales = self._tensor(f"{name}.int8", rounded), self._tensor(f"{name}.scales", scale)
        if node.op_type == "Gather":
            rows, own = (self._add("Gather", table, node.input[1]) for table in (weight, scales))
            self._add("Mul", self._add("Cast", rows, to=1), own)
        elif node.op_type == "Conv":
            self._add("Conv", node.input[0], self._add("Mul", self._add("Cast", weight, to=1), scales), *node.input[2:])
            self.nodes[-1].attribute.extend(node.attribute)
        else:
            weight = weight if layer.axis else self._add("Transpose", weight, perm=[1, 0])
            scales = self._tensor(f"{name}.scale", scale.ravel())
            if how == "weights":
                result = self._add("MatMul", node.input[0], self._add("Mul", self._add("Cast", weight, to=1), scales))
            else:
                values = self._add("DynamicQuantizeLinear", node.input[0])
                step, zero = f"{values}.step", f"{values}.zero"
                self.nodes[-1].output.extend([step, zero])
                zeros = self._tensor(f"{name}.zeros", np.zeros(scale.size, np.int8))
                sums = self._add("Cast", self._add("MatMulInteger", values, weight, zero, zeros), to=1)
                result = self._add("Mul", sums, self._add("Mul", step, scales))
            if len(node.input) > 2:
                self._add("Add", result, node.input[2])
        self.nodes[-1].output[0] = node.output[0]

    def _add(self, operator: str, *inputs: str, **options: Any) -> str:
        import onnx

        name = f"int8_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], name, **options))
        return name

    def _tensor(self, name: str, values: np.ndarray) -> str:
        import onnx

        self.tensors[name] = onnx.numpy_helper.from_array(values, name)
        return name


def _needed(nodes: list[Any], outputs: set[str]) -> tuple[list[Any], set[str]]:
    """The nodes that lead to these outputs, and the names that those read."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input)
    return kept[::-1], needed
