"""Prints pretrained ResNet-18's top-1 accuracy on a folder of 224x224 photos, each named after its class index."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import relaxvm
from benchmarks import models

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read_photo(path: Path) -> np.ndarray:
    pixels = np.asarray(Image.open(path).convert("RGB"), np.float32) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype")
    options = parser.parse_args()
    photos = sorted(options.folder.glob("*.jpg"))
    if not photos:
        parser.error("the folder has no .jpg files")
    classify = relaxvm.VirtualMachine(relaxvm.compile(models.pretrained_resnet(18), dtype=options.dtype))["main"]
    right = sum(classify(read_photo(path)[None]).argmax() == int(path.stem) for path in photos)
    print(f"top-1: {right / len(photos):.1%} ({right} of {len(photos)})")


if __name__ == "__main__":
    main()
