"""Write small images in the ways that cameras and programs save them, each with the pixels that its owner sees.

Usage: make_image_cases.py DIR

It needs Pillow and NumPy. `NAME.EXT` comes with `NAME.rgb`, the upright pixels that Pillow decodes from it.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

WIDTH, HEIGHT = 24, 16


def picture() -> Image.Image:
    """A picture that no turn or flip leaves the same, and that is smooth enough for JPEG."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    return Image.fromarray(np.stack([20 + 9 * x, 30 + 12 * y, 230 - 4 * x - 6 * y], axis=-1).astype(np.uint8))


def turned(orientation: int) -> dict[str, Any]:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return {"exif": exif}


def main(folder: Path) -> None:
    plain = picture()
    clear = Image.merge("RGBA", [*plain.split(), plain.getchannel("R")])
    animated = {"save_all": True, "append_images": [ImageOps.invert(plain)]}
    cases: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "one-bit.png": (plain.convert("1"), {}),
        "grey-alpha.png": (clear.convert("LA"), {}),
        "grey-16.png": (Image.fromarray(np.asarray(plain.convert("L")).astype(np.uint16) * 257), {}),
        "palette.png": (plain.quantize(16), {"transparency": 3, "bits": 4}),
        "animated-png.png": (plain, animated),
        "animated-gif.gif": (plain, animated),
        "animated-webp.webp": (plain, {**animated, "lossless": True}),
        "alpha-webp.webp": (clear, {"lossless": True, "exact": True}),
        "lossy.webp": (plain, {}),
        "baseline.jpg": (plain, {}),
        "grey.jpg": (plain.convert("L"), {}),
        "cmyk.jpg": (plain.convert("CMYK"), {}),
        "progressive.jpg": (plain, {"progressive": True}),
        "turned-jpeg.jpg": (plain, turned(6)),
        "turned-webp.webp": (plain, {**turned(8), "lossless": True}),
        **{f"turned-{orientation}.png": (plain, turned(orientation)) for orientation in range(2, 9)},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (image, options) in cases.items():
        image.save(folder / name, **options)
        seen = ImageOps.exif_transpose(Image.open(folder / name))
        # Pillow clips 16-bit grey to white when it converts, where a viewer scales it.
        seen = plain.convert("L") if seen.mode == "I;16" else seen
        (folder / name).with_suffix(".rgb").write_bytes(seen.convert("RGB").tobytes())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
