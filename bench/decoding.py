"""What decoding costs, for each kind of photo.

python -m bench.decoding memory    the peak bytes for each pixel, beside what fobor allows for (Linux)
python -m bench.decoding speed     the time of a photo in a pool of one worker, and a checksum of its pixels
"""

import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import tifffile
from PIL import Image, ImageCms

from fobor.inputs.photos.pool import DecodePool
from fobor.inputs.photos.preprocessing import Preprocessing

LOAD = Preprocessing(levels=(0.0, 4096.0)).load


def write_photos(folder: Path, size: tuple[int, int]) -> list[Path]:
    """Each is turned by its EXIF where the format allows, since that costs one more copy."""
    pillow_heif.register_heif_opener()
    colour = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8), "CMYK").resize(size)
    alpha = Image.merge("RGBA", colour.split())
    exif = Image.Exif()
    exif[274] = 6
    turned = {"exif": exif, "icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
    alpha.convert("RGB").save(folder / "plain.jpg")
    colour.save(folder / "progressive-cmyk.jpg", progressive=True, exif=exif)
    alpha.convert("RGB").save(folder / "plain.bmp")
    alpha.convert("RGB").save(folder / "plain.png", compress_level=1)
    alpha.save(folder / "alpha.png", compress_level=1, **turned)
    alpha.save(folder / "alpha.webp", method=0, **turned)
    alpha.save(folder / "alpha.avif", speed=10, subsampling="4:4:4", **turned)
    alpha.convert("RGB").save(
        folder / "display-p3.heic", enc_params={"preset": "ultrafast"}, exif=exif, color_primaries=12
    )
    colour.save(folder / "cmyk.tif", exif=exif)
    alpha.save(folder / "alpha.jp2")
    deep = np.asarray(alpha).astype(np.uint16) * 16
    tifffile.imwrite(folder / "deep-grey.tif", deep[..., 0])
    tifffile.imwrite(folder / "float.tif", deep[..., 0].astype(np.float32))
    tifffile.imwrite(folder / "deep-alpha.tif", deep, photometric="rgb", extrasamples=["unassalpha"])
    tifffile.imwrite(folder / "deep-planes.tif", deep[..., :3].transpose(2, 0, 1), photometric="rgb", planarconfig=2)
    return sorted(folder.iterdir())


def resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])


def peak_and_rest(path: str) -> tuple[int, int]:
    """Runs in a new worker: the most memory that the photo took, and what the worker holds afterwards."""
    before = resident("VmRSS:")
    LOAD(path)
    return resident("VmHWM:") - before, resident("VmRSS:")


def memory(folder: Path) -> None:
    from bench.decoding import peak_and_rest  # a worker can't import it from __main__

    width, height = 4000, 3000
    for path in write_photos(folder, (width, height)):
        with DecodePool(1) as pool:
            peak, rest = next(pool.map(peak_and_rest, [path]))
            pool.memory_limit = 10**6
            allowed = next(pool.map(LOAD, [path])).cause.split(" need ")[1].split()[0]
        print(f"{path.name:22} {peak / width / height:5.1f} B a pixel, {peak / 1e6:4.0f} MB", end=" ")
        print(f"of {allowed:>3} allowed, {rest / 1e6:.0f} MB after")


def speed(folder: Path) -> None:
    with DecodePool(1) as pool:
        for path in write_photos(folder, (640, 480)):
            pixels, seconds = next(pool.map(LOAD, [path])), []
            for _ in range(5):
                start = time.perf_counter()
                list(pool.map(LOAD, [path] * 8))
                seconds.append((time.perf_counter() - start) / 8)
            print(f"{path.name:22} {1000 * min(seconds):6.1f} ms  {zlib.crc32(pixels.tobytes()):08x}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"memory": memory, "speed": speed}[sys.argv[1]](Path(scratch))
