"""Photos as the bytes of their files."""

import io


def saved(image, form, **options):
    image.save(data := io.BytesIO(), form, **options)
    return data.getvalue()
