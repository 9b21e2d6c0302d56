"""One file for each kind of work that `peers.py` times."""

import os

# Before any library reads them: no telemetry, no asking for the latest version, and no GPU.
os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "LIGHTLY_TRAIN_POSTHOG_KEY": "", "DO_NOT_TRACK": "1"}
os.environ |= {"LIGHTLY_DID_VERSION_CHECK": "True", "NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
