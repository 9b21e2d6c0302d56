"""A peer's usual script for greedy answers, and the conversion that its documentation gives.

    python texts.py convert|time RUNTIME PRECISION MODEL FOLDER INPUTS.json

ONNX Runtime and OpenVINO generate through Optimum, which needs transformers 4.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer, GenerationConfig

sys.modules["openvino_telemetry"] = None  # without it, OpenVINO and NNCF send nothing
for unused in ("datasets", "sentence_transformers"):  # Optimum would import them, beside too old a huggingface_hub
    sys.modules[unused] = None
BATCH = 32
action, runtime, precision, name, folder, listing = sys.argv[1:]
place, texts = Path(folder, precision), json.loads(Path(listing).read_text())
tokenizer, settings = AutoTokenizer.from_pretrained(name), GenerationConfig.from_pretrained(name)


def convert():
    """From the fp32 form, which comes first."""
    if runtime == "ctranslate2":
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(name).convert(str(place), quantization=precision.replace("fp", "float"))
    elif runtime == "openvino":
        from optimum.intel import OVModelForSeq2SeqLM

        OVModelForSeq2SeqLM.from_pretrained(name, export=True, load_in_8bit=precision == "int8").save_pretrained(place)
    elif precision == "fp32":
        from optimum.onnxruntime import ORTModelForSeq2SeqLM

        ORTModelForSeq2SeqLM.from_pretrained(name, export=True).save_pretrained(place)
    else:
        from onnxruntime.quantization import QuantType, quantize_dynamic

        for file in shutil.copytree(place.with_name("fp32"), place).glob("*.onnx"):
            quantize_dynamic(file, file, weight_type=QuantType.QInt8, extra_options={"EnableSubgraph": True})


def with_ctranslate2(workers):
    import ctranslate2

    threads = len(os.sched_getaffinity(0)) // workers
    translator = ctranslate2.Translator(str(place), inter_threads=workers, intra_threads=threads)

    def generate(some):
        tokens = list(map(tokenizer.convert_ids_to_tokens, tokenizer(some, truncation=True).input_ids))
        options = {"beam_size": 1, "max_batch_size": BATCH, "max_decoding_length": settings.max_new_tokens}
        answers = [result.hypotheses[0] for result in translator.translate_batch(tokens, **options)]
        return tokenizer.batch_decode(list(map(tokenizer.convert_tokens_to_ids, answers)), skip_special_tokens=True)

    return generate


def with_generate():
    if runtime == "transformers":
        from transformers import AutoModelForSeq2SeqLM as Model
    elif runtime == "openvino":
        from optimum.intel import OVModelForSeq2SeqLM as Model
    else:
        from optimum.onnxruntime import ORTModelForSeq2SeqLM as Model
    model = Model.from_pretrained(name if runtime == "transformers" else place)

    def generate(some):
        by_length, answers = sorted(some, key=lambda text: len(tokenizer(text).input_ids)), {}
        for batch in (by_length[first : first + BATCH] for first in range(0, len(some), BATCH)):
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            written = model.generate(**inputs, max_new_tokens=settings.max_new_tokens)
            answers.update(zip(batch, tokenizer.batch_decode(written, skip_special_tokens=True)))
        return [answers[text] for text in some]

    return generate


def timed(generate, some):
    started = time.perf_counter()
    answers = generate(some)
    return time.perf_counter() - started, answers


if action == "convert":
    convert()
else:
    is_ct2 = runtime == "ctranslate2"  # a worker for each core in bulk, and all the cores for one input
    alone = with_ctranslate2(1) if is_ct2 else with_generate()
    latency = median(timed(alone, [text])[0] for text in texts[:5])
    print(json.dumps([*timed(with_ctranslate2(len(os.sched_getaffinity(0))) if is_ct2 else alone, texts), latency]))
