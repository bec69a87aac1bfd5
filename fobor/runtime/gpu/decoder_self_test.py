"""The GPU decoder's self-test: generated JPEGs of each kind that it is given, compared with the workers' pixels."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageCms

from fobor.errors import check
from fobor.inputs.photos.plain import END_OF_IMAGE, describe
from fobor.inputs.photos.preprocessing import Preprocessing
from fobor.runtime.gpu.cuda import Gatherer
from fobor.runtime.gpu.decoder import GpuDecoder
from fobor.runtime.pixels import DevicePhoto

# In levels of 255. Decoders round differently by a level or two, and blocky colour is off by tens.
MEAN_ERROR, LARGEST_ERROR = 1.0, 8
# nvJPEG decodes a photo of over a megapixel by other means than a small one.
LARGE = (1443, 1085)
START_OF_SCAN = b"\xff\xda"


def _jpeg(size: tuple[int, int], seed: int, mode: str = "RGB", cell: int = 6, **options: object) -> bytes:
    """Blobs of colour, each about `cell` pixels wide."""
    blobs = np.random.default_rng(seed).integers(48, 208, (size[1] // cell + 2, size[0] // cell + 2, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blobs).resize(size, Image.Resampling.BILINEAR).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def swapped_profile() -> bytes:
    """sRGB with its red and green exchanged, as a colour profile whose neglect is plain to see."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")


class DecoderSelfTest:
    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, turned = preprocessing, Image.Exif()
        turned[ExifTags.Base.Orientation] = 6
        short = min(round(1.2 * preprocessing.least_side()), 2048)
        small = (short + 37, short)
        self.files = {
            "4:2:0": _jpeg(small, 0, subsampling="4:2:0"),
            "4:2:2 and turned": _jpeg(small, 1, subsampling="4:2:2", exif=turned),
            "4:4:4 with a colour profile": _jpeg(small, 2, subsampling="4:4:4", icc_profile=swapped_profile()),
            "progressive": _jpeg(small, 3, progressive=True),
            "grey": _jpeg(small, 4, "L"),
            "large": _jpeg(LARGE, 5, cell=max(6, 16 * LARGE[1] // short), quality=90),
        }
        self.expected = {name: preprocessing.load(data) for name, data in self.files.items()}

    def verify(self, decoder: GpuDecoder) -> list[list[DevicePhoto]]:
        """Refuse a decoder that gets a photo wrong on any worker. Gives each worker's photos."""
        batches = []
        for _ in range(decoder.workers):
            photos = dict(zip(self.files, self._load(decoder, [*self.files.values()]), strict=True))
            decoded = {name: photo for name, photo in photos.items() if photo}
            check(bool(decoded), "nvImageCodec decodes no JPEG on this GPU. Check that nvJPEG is installed.")
            for name, pixels in zip(decoded, self.download([*decoded.values()]), strict=True):
                fault = _difference(pixels, self.expected[name])
                check(not fault, f"it fails its self-test: a JPEG that is {name} {fault}.")
            batches.append([*decoded.values()])
        return batches

    def is_safe_with_gaps(self, decoder: GpuDecoder) -> bool:
        """Whether a JPEG whose data ends early is refused, or filled as libjpeg fills it. Call it after `verify`."""
        # They differ from the pictures decoded before, which a decoder may leave in the gap.
        files = [_jpeg(Image.open(io.BytesIO(self.files[name])).size, 6, cell=24) for name in ("4:2:0", "large")]
        files = [data[: (data.index(START_OF_SCAN) + len(data)) // 2].rstrip(b"\xff") + END_OF_IMAGE for data in files]
        return not any(
            photo and _difference(self.download([photo])[0], self.preprocessing.load(data))
            for _ in range(decoder.workers)
            for data, photo in zip(files, self._load(decoder, files), strict=True)
        )

    def download(self, photos: Sequence[DevicePhoto]) -> np.ndarray:
        return Gatherer(photos[0].device, self.preprocessing.side).download(photos)

    def _load(self, decoder: GpuDecoder, files: list[bytes]) -> list[DevicePhoto | None]:
        jpegs = [describe(self.preprocessing, data, find_gaps=False) for data in files]
        photos = iter(decoder.load([jpeg for jpeg in jpegs if jpeg]) if any(jpegs) else ())
        return [next(photos) if jpeg else None for jpeg in jpegs]


def _difference(got: np.ndarray, expected: np.ndarray) -> str | None:
    error = np.abs(got.astype(np.int16) - expected)
    if error.mean() <= MEAN_ERROR and error.max() <= LARGEST_ERROR:
        return None
    return f"is off by {error.mean():.1f} levels on average, and by up to {error.max()}"
