"""Photos as the bytes of their files."""

import io

from fobor.analysis.samples import synthetic_photo

PICTURE = synthetic_photo(0, 96, 72)


def saved(image, form, **options):
    image.save(data := io.BytesIO(), form, **options)
    return data.getvalue()
