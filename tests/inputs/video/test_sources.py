"""Telling cameras from files, and naming them. Nothing here connects to anything."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fobor import FoborError
from fobor.inputs.video.sources import is_live, public_name

MISTYPED = ["rtsp:/", "rtsp//", "rtsp:", "rtsp:///", "rtsp;//", "rtsp:\\\\", "rstp://", " rtsp://", "'rtsp://", ""]


@given(
    st.sampled_from(["rtsp://", "RTSPS://", "http://", *MISTYPED]),
    st.sampled_from(["admin:{}@127.0.0.1:554/a", "127.0.0.1/a?user=me&password={}"]),
    st.text("ab/:@#?&=%! ", max_size=8),
)
def test_no_password_is_in_a_sources_name(start, form, text):
    password = f"XX{text.replace('&', '') if 'password' in form else text}YY"
    name = public_name(start + form.format(password))
    assert ("XX" in name, "YY" in name, "127.0.0.1" in name) == (False, False, True)


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://admin:secret@127.0.0.1:554/a?b=1", "rtsp://127.0.0.1:554/a?b=1"),
        ("rtsp://admin:secret127.0.0.1:554/a", "rtsp://admin:***"),
        ("rtsp://[::1]:554/a", "rtsp://[::1]:554/a"),
        ("rtsp://127.0.0.1/user=admin&password=secret&channel=1", "rtsp://127.0.0.1/user=admin&password=***&channel=1"),
        ("/dev/video0", "/dev/video0"),
    ],
)
def test_a_cameras_name_keeps_what_tells_it_from_others(address, name):
    assert (is_live(address), public_name(address)) == (True, name)


@pytest.mark.parametrize("address", [*(f"{start}me:secret@127.0.0.1/a" for start in MISTYPED), "http://[::1]/a.jpg"])
def test_any_other_address_is_refused(address):
    with pytest.raises(FoborError, match="rtsp://USER:PASSWORD@HOST/PATH") as refusal:
        is_live(address)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("path", ["a@2x.png", "C:\\me@work\\a.jpg", "data/key=5/a.jpg", "rtsp/12:30.mp4"])
def test_a_path_is_left_as_it_is(path):
    assert (is_live(path), public_name(path)) == (False, path)
