"""A peer's usual script for vectors or logits from image files, and the conversion that its documentation gives.

python images.py convert|run|time RUNTIME PRECISION MODEL FOLDER LIST_OF_FILES
"""

import json
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from transformers import AutoImageProcessor

sys.modules["openvino_telemetry"] = None  # without it, OpenVINO and NNCF send nothing
BATCH = 8
action, runtime, precision, name, folder, listing = sys.argv[1:]
folder, paths = Path(folder), Path(listing).read_text().splitlines()
processor = AutoImageProcessor.from_pretrained(name)


def pixels(some):
    return processor([Image.open(path) for path in some], return_tensors="np")["pixel_values"]


def torch_model():
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForImageClassification

    classifies = "Classification" in AutoConfig.from_pretrained(name).architectures[0]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = (AutoModelForImageClassification if classifies else AutoModel).from_pretrained(
                name, dtype=dtype
            )

        def forward(self, pixel_values):
            return self.model(pixel_values.to(dtype))["logits" if classifies else "pooler_output"].float()

    return torch, OneOutput().eval().requires_grad_(False)


def convert():
    """From the fp32 form, which comes first. The files are those to calibrate on."""
    if precision == "fp32":
        torch, model = torch_model()
        example = torch.from_numpy(pixels(paths[:2]))
    if (runtime, precision) == ("onnxruntime", "fp32"):
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(
            model, (example,), folder / "fp32.onnx", input_names=["x"], dynamic_shapes=shapes, external_data=False
        )
    elif runtime == "onnxruntime":
        from onnxruntime.quantization import QuantType, quant_pre_process, quantize_dynamic

        quant_pre_process(folder / "fp32.onnx", folder / "ready.onnx", skip_symbolic_shape=True)
        kinds = {"weight_type": QuantType.QInt8, "op_types_to_quantize": ["MatMul"], "per_channel": True}
        quantize_dynamic(folder / "ready.onnx", folder / "int8.onnx", **kinds)
    elif precision == "fp32":
        import openvino

        converted = openvino.convert_model(model, example_input=example, input=[-1, *example.shape[1:]])
        openvino.save_model(converted, folder / "fp32.xml", compress_to_fp16=False)
    else:
        import nncf
        import openvino

        samples, options = nncf.Dataset(paths, lambda path: pixels([path])), {"model_type": nncf.ModelType.TRANSFORMER}
        rounded = nncf.quantize(
            openvino.Core().read_model(folder / "fp32.xml"), samples, subset_size=len(paths), **options
        )
        openvino.save_model(rounded, folder / "int8.xml")


def load():
    if runtime == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(folder / f"{precision}.onnx")
        return lambda batch: session.run(None, {"x": batch})[0]
    if runtime == "openvino":
        import openvino

        compiled = openvino.compile_model(folder / f"{precision}.xml", "CPU")
        return lambda batch: compiled(batch)[0]
    torch, model = torch_model()
    return lambda batch: model(torch.from_numpy(batch)).numpy()


def timed(some):
    started = time.perf_counter()
    rows = np.concatenate([model(pixels(some[first : first + BATCH])) for first in range(0, len(some), BATCH)])
    return time.perf_counter() - started, rows


if action == "convert":
    convert()
else:
    model = load()
    if action == "time":
        timed(paths[:BATCH])
    seconds, rows = timed(paths)
    np.save(folder / "rows.npy", rows)
    if action == "time":
        print(json.dumps([seconds, median(timed([path])[0] for path in paths[:11])]))
