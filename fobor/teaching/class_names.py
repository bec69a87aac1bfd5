"""Reading the names of taught classes, as training reads those of its own."""

from dataclasses import replace
from itertools import compress

import numpy as np

from fobor.bundle.bundle import Manifest
from fobor.calib.support import Role, Support
from fobor.head.forward import Head, term_inputs
from fobor.head.ops import NUMPY
from fobor.head.terms import TERMS
from fobor.toolkit.names import name_features

# A name is used if it fits its class's usual photo better than the other names fit this share of their photos.
LEAST_FIT = 0.05


def with_names(
    head: Head, support: Support, manifest: Manifest, new: dict[int, str]
) -> tuple[Head, Support, tuple[str, ...]]:
    """The head and the support set with a plain prompt for each `new` class whose name describes its photos.

    The names that were used come last. There are none where the text encoder is not installed.
    """
    model, rows = head.model, head.text_rows.copy()
    named = support.photos(Role.TRAINING) & (rows[support.labels] >= 0)
    # The support set keeps a pooled feature's direction, which is all that a name needs unless the feature is shaped.
    is_plain = manifest.views == 1 and model.high is None and not head.spec.ash
    if not (new and is_plain and "name" in support.measured and named.any()):
        return head, support, ()
    if (texts := name_features(manifest.backbone, list(new.values()))) is None:
        return head, support, ()

    inputs = term_inputs(NUMPY, head, {"pooled": support.spaces["global"][:, None]})
    values = TERMS["name"].measure(inputs._replace(model=replace(model, frozen=texts)))
    least = np.quantile(support.measured["name"][named, rows[support.labels[named]]], LEAST_FIT)
    fits = np.array([np.median(values[support.labels == label, column]) >= least for column, label in enumerate(new)])
    rows[np.array(list(new))[fits]] = len(model.frozen) + np.arange(fits.sum())
    return (
        replace(head, model=replace(model, frozen=np.concatenate([model.frozen, texts[fits]]), text_rows=rows)),
        replace(support, measured=support.measured | {"name": np.hstack([support.measured["name"], values[:, fits]])}),
        tuple(compress(new.values(), fits)),
    )
