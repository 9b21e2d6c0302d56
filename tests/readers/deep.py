"""Deep, many-banded and DICOM files for tests."""

import struct
import zlib

import numpy as np
import pydicom
from PIL import Image


def scene(seed, low=0, high=4095, bands=None, size=(24, 32)):
    return np.random.default_rng(seed).integers(low, high + 1, (*size, bands) if bands else size).astype(np.uint16)


def levels(values, low, high):
    """The picture that a linear range gives."""
    scaled = np.clip((np.asarray(values, float) - low) / (high - low), 0, 1) * 255
    return scaled if scaled.ndim == 3 else np.dstack([scaled] * 3)


def shows(picture, expected):
    return np.asarray(picture).shape == expected.shape and np.abs(np.asarray(picture) - expected).max() < 0.51


def save_deep(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **options)
    return path


def save_colour_png(path, values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    return path


def save_dicom(path, values, interpretation="MONOCHROME2", bits=12, **tags):
    scan = pydicom.Dataset()
    scan.file_meta = pydicom.dataset.FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, interpretation, bits)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)
    return path
