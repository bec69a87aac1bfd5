"""A bundle opens whole or is refused with the cause, and a stranger's reaches nothing outside itself."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fobor
from fobor import Detector, FoborError
from fobor.bundle.bundle import BUNDLES, Bundle
from fobor.system.files import digest
from tests.helpers import ROOT, photo
from tests.platforms import needs_links

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


def test_format_1_still_opens_and_gives_its_answers(tmp_path):
    pytest.importorskip("torch")  # it also tries the PyTorch engine
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    photos = [FORMAT_1 / "photos" / name for name in expected]
    for engine in ("onnxruntime", "pytorch"):
        results = Detector.load(FORMAT_1 / "bundle", device="cpu", engine=engine).predict(photos)
        assert [[result.verdict, result.label] for result in results] == [row[:2] for row in expected.values()]
        np.testing.assert_allclose(
            [result.score for result in results], [row[2] for row in expected.values()], atol=0.3
        )
    exported = Detector.load(fobor.export_bundle(FORMAT_1 / "model", tmp_path / "bundle").folder)
    assert [result.label for result in exported.predict(photos[:2])] == [row[1] for row in expected.values()][:2]


@pytest.mark.parametrize("engine", ["onnxruntime", "pytorch"])
def test_format_2_still_gives_its_answers_and_can_be_undone(tmp_path, engine):
    if engine == "pytorch":
        pytest.importorskip("torch")
    bundle = shutil.copytree(FORMAT_2 / "bundle", tmp_path / "bundle")
    for expected in json.loads((FORMAT_2 / "expected.json").read_text()).values():
        with Detector.load(bundle, device="cpu", engine=engine) as detector:
            results = detector.predict([FORMAT_2 / "photos" / name for name in expected])
        assert [[result.verdict, result.label] for result in results] == [row[:2] for row in expected.values()]
        # Engines round int8 differently, and a score of 1 is one deviation of the known photos.
        np.testing.assert_allclose([each.score for each in results], [row[2] for row in expected.values()], atol=0.3)
        fobor.undo(bundle)


def test_a_model_of_format_2_still_exports(tmp_path):
    pytest.importorskip("torch")
    with Detector.load(fobor.export_bundle(FORMAT_2 / "model", tmp_path / "bundle").folder) as detector:
        results = detector.predict([FORMAT_2 / "photos" / f"{name}.png" for name in ("first", "second", "other")])
    assert [result.verdict for result in results] == ["known", "known", "unknown"]
    assert [result.label for result in results[:2]] == ["class 0", "class 1"]


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "encoder.safetensors").write_bytes(b"cut"), "encoder.safetensors is cut short"),
        (lambda folder: (folder / "graph.onnx").unlink(), "graph.onnx is missing"),
        (lambda folder: edit(folder / "bundle.json", b"bolts", b"belts"), "bundle.json has been edited"),
        (lambda folder: edit(folder / "bundle.json", b'"format": 3', b'"format": 4'), "format 4.*Upgrade fobor"),
        (lambda folder: (folder / "bundle.json").write_text("{"), "bundle.json can't be read"),
        (shutil.rmtree, "there is no bundle at"),
    ],
)
def test_damage_is_named(own_bundle, damage, cause):
    damage(own_bundle)
    with pytest.raises(FoborError, match=cause):
        Detector.load(own_bundle)


def test_a_model_and_a_bundle_are_not_mistaken_for_each_other(model, bundle, tmp_path):
    with pytest.raises(FoborError, match=r"is a model, not a bundle.*fobor export"):
        Detector.load(model)
    with pytest.raises(FoborError, match="is a bundle, not a model"):
        fobor.export_bundle(bundle, tmp_path / "out")


def test_only_our_own_output_is_overwritten(model, own_bundle):
    (own_bundle / "results.csv").write_text("mine")
    for target, message in (
        (own_bundle, "holds results.csv"),
        (own_bundle.parent, "not a fobor bundle"),
        (model, "not a fobor bundle"),
    ):
        with pytest.raises(FoborError, match=message):
            fobor.export_bundle(model, target)
    assert (own_bundle / "results.csv").read_text() == "mine"


def point_outside(graph, folder):
    tensor = next(tensor for tensor in graph.initializer if tensor.external_data)
    next(entry for entry in tensor.external_data if entry.key == "location").value = "../secret"


def add_vendor_operator(graph, folder):
    graph.node.append(onnx.helper.make_node("EPContext", [], ["x"], domain="com.microsoft"))


def link_outside(graph, folder):
    (folder / "head.safetensors").rename(folder.parent / "secret")
    (folder / "head.safetensors").symlink_to("../secret")


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (point_outside, "reads ../secret"),
        (add_vendor_operator, "not standard ONNX"),
        pytest.param(link_outside, "lies outside", marks=needs_links),
    ],
)
def test_a_resealed_bundle_reaches_nothing_outside(own_bundle, tamper, cause):
    manifest, proto = Bundle.open(own_bundle).manifest, onnx.load(own_bundle / "graph.onnx", load_external_data=False)
    tamper(proto.graph, own_bundle)
    (own_bundle / "graph.onnx").write_bytes(proto.SerializeToString())
    BUNDLES.seal(own_bundle, manifest)
    with pytest.raises(FoborError, match=cause):
        Bundle.open(own_bundle)


@pytest.mark.parametrize(
    ("name", "options"), [("local-dir:elsewhere", {}), ("resnet18", {"pretrained_cfg": {"file": "elsewhere"}})]
)
def test_a_manifest_can_not_make_timm_load_a_file(own_bundle, name, options):
    pytest.importorskip("timm")
    manifest = Bundle.open(own_bundle).manifest
    encoder = manifest.encoder | {
        "family": "classifier",
        "options": {"name": name, "width": 1, "out": 1, "options": options},
    }
    BUNDLES.seal(own_bundle, replace(manifest, encoder=encoder))
    with pytest.raises(FoborError, match=r"no architecture|bad timm options"):
        Detector.load(own_bundle, engine="pytorch", device="cpu")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 5000) | st.floats(-9, 9) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)


@given(st.data())
def test_any_manifest_gives_a_result_or_a_clear_error(own_bundle, bundle, data):
    envelope = json.loads((bundle / "bundle.json").read_text())
    content = envelope["content"]
    part = data.draw(
        st.sampled_from([envelope, envelope["files"], content, content["framing"], content["calibration"]])
    )
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(json_values)
    envelope["checksum"] = digest(envelope["files"], envelope["content"])
    (own_bundle / "bundle.json").write_text(json.dumps(envelope))
    try:
        with Detector.load(own_bundle, device="cpu", engine="onnxruntime", workers=1) as detector:
            assert detector.predict(photo(0))[0].label in detector.classes
    except FoborError as error:
        assert "bundle" in str(error)
