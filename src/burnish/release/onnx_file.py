"""A module as an ONNX file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from burnish.errors import MachineError, import_extra

_TAKE_WEIGHTS = ("MatMul", "Gemm", "Conv", "Gather", "Transpose")
_MOST_BYTES_IN_ONE_FILE = 2_000_000_000


def require_onnx() -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "The ONNX format")


def write_onnx(path: Path, module: nn.Module, inputs: dict[str, Tensor], outputs: list[str], free: list[str]) -> None:
    """`free` names the inputs' leading axes, whose sizes may vary. The examples must have two or more along each."""
    axes = dict.fromkeys(range(len(free)), torch.export.Dim.DYNAMIC)
    with _quietly():
        try:
            program = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(axes,) * len(inputs),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise MachineError(
                f"torch cannot write this model as ONNX ({cause}). Use --format transformers."
            ) from error
        assert program is not None
        program.rename_axes({program.model.graph.inputs[0].shape[axis]: name for axis, name in enumerate(free)})  # type: ignore[index, misc]
        program.model.graph.metadata_props.clear()
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, which name this machine's folders
        program.save(path)  # past 2 GB, the weights go in a file beside it


def round_onnx(path: Path, dtype: torch.dtype) -> None:
    """Store the layers' weights in 16 bits, each behind a cast. The arithmetic stays fp32, which every runtime has."""
    import onnx

    model, kinds = onnx.load(path), onnx.TensorProto
    weights = {name for node in model.graph.node if node.op_type in _TAKE_WEIGHTS for name in node.input}
    for tensor in model.graph.initializer:
        if tensor.name in weights and tensor.data_type == kinds.FLOAT:
            rounded = torch.tensor(onnx.numpy_helper.to_array(tensor)).to(dtype)
            name, kind = f"{tensor.name}.rounded", kinds.BFLOAT16 if dtype == torch.bfloat16 else kinds.FLOAT16
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [name], [tensor.name], to=kinds.FLOAT))
            raw = rounded.view(torch.int16).numpy().tobytes()
            tensor.CopyFrom(onnx.helper.make_tensor(name, kind, rounded.shape, raw, raw=True))
    beside = path.with_name(f"{path.name}.data")
    beside.unlink(missing_ok=True)
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MOST_BYTES_IN_ONE_FILE
    onnx.save(model, path, save_as_external_data=is_large, location=beside.name)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on operators that no model here uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
