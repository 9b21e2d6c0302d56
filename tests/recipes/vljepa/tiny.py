from burnish.data.scenes import write_scenes

NOISY = {"predictor.dropout": 0.2, "predictor.noise": 0.5, "decoder.enabled": True, "decoder.steps": 4}


def write_data(folder):
    return write_scenes(folder / "scenes", train=30, val=12, size=48)
