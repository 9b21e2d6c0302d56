"""Running the peers' scripts, each in a process of its own. Converting a model is never timed."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = {"transformers": "transformers", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
NAMES["ctranslate2"] = "CTranslate2"


def command(*words, environment=None):
    """Its seconds, and what it printed."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, check=True, env=environment)
    return time.perf_counter() - started, done.stdout.decode()


def with_peer(script, action, runtime, precision, model, inputs, calibration, options):
    """The script's seconds, its last line if it times itself, and its folder."""
    folder, environment = options.lasting / f"{script}-{runtime}-{Path(model).name}", dict(os.environ)
    if script == "texts" and runtime in ("onnxruntime", "openvino"):
        aside = environment.get("BURNISH_OPTIMUM", Path(sys.prefix, "optimum"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(aside), environment.get("PYTHONPATH")]))
    folder.mkdir(exist_ok=True)

    def run(action, precision, listing):
        return command(
            SCRIPTS / f"{script}.py", action, runtime, precision, model, folder, listing, environment=environment
        )

    for needed in dict.fromkeys(["fp32", precision]) if runtime != "transformers" else ():
        if not (done := folder / f"{needed}.converted").exists():
            run("convert", needed, calibration)
            done.touch()
    seconds, printed = run(action, precision, inputs)
    return seconds, json.loads(printed.splitlines()[-1]) if action == "time" else None, folder
