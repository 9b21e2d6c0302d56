"""Ways to damage a release's files. Each gives a function of its folder."""

import json

from safetensors.torch import load_file, save_file


def weights(change):
    def plant(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})

    return plant


def setting(file, *keys, value):
    def plant(folder):
        stored = section = json.loads((folder / file).read_text())
        for key in keys[:-1]:
            section = section[key]
        assert section[keys[-1]] != value
        section[keys[-1]] = value
        (folder / file).write_text(json.dumps(stored))

    return plant


def code(file, old, new):
    def plant(folder):
        source = (folder / file).read_text()
        assert old in source
        (folder / file).write_text(source.replace(old, new))

    return plant
