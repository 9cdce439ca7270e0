"""The tensor file formats, and their file name suffixes."""

from enum import StrEnum


class FileFormat(StrEnum):
    """A tensor file format. The values appear in JSON reports."""

    HDF5 = "hdf5"
    NPY = "npy"
    NPZ = "npz"
    PB = "pb"  # an ONNX TensorProto, or a directory of them
    RAW = "raw"
    TEXT = "text"
    CSV = "csv"  # includes TSV
    IMAGE = "picture"
    POLYGRAPHY = "polygraphy"  # the JSON of NVIDIA's Polygraphy, which is detected only to explain how to convert it


FORMATS_BY_SUFFIX = {
    ".h5": FileFormat.HDF5,
    ".hdf5": FileFormat.HDF5,
    ".hdf": FileFormat.HDF5,
    ".bin": FileFormat.RAW,
    ".raw": FileFormat.RAW,
    ".csv": FileFormat.CSV,
    ".tsv": FileFormat.CSV,
    ".npy": FileFormat.NPY,
    ".npz": FileFormat.NPZ,
    ".pb": FileFormat.PB,
    ".txt": FileFormat.TEXT,
}
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
