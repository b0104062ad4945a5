"""Seeded weights with the keys and shapes of the published checkpoints."""

import json
import zlib

import numpy as np
import torch

from tests.processes import FIXTURES


def seeded(key, shape):
    """Draw values that keep activations near unit scale through fifty layers."""
    rng = np.random.RandomState(zlib.crc32(key.encode()))
    if len(shape) == 4:
        values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        if key == "conv1.weight":  # Broden+'s input spans 0-255
            values /= 64
    elif key.endswith(("weight", "running_var")):
        values = rng.uniform(0.8, 1.2, shape)
    else:
        values = rng.uniform(-0.1, 0.1, shape)
    return torch.from_numpy(values.astype(np.float32))


def write_checkpoints(folder, keys="keys.json"):
    """Return the paths of the encoder and the decoder."""
    for half, shapes in json.loads((FIXTURES / "upernet" / keys).read_text()).items():
        state = {key: seeded(key, shape) for key, shape in shapes.items()}
        torch.save(state, folder / f"{half}.pth", _use_new_zipfile_serialization=False)
    return folder / "encoder.pth", folder / "decoder.pth"
