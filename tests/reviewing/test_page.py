"""The review page, in a real browser."""

import re
import shutil
import threading

import pytest

from fobor.bundle.bundle import Bundle
from fobor.calib.support import Role
from fobor.teaching.site import Site
from tests.helpers import CLASSES, write_photos
from tests.reviewing.servers import reviewing

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

HOSTILE = "<img src=x onerror=alert(1)>"
TABLET = {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def visit(browser):
    """Opens a review. It must raise no error, open no dialog and fetch nothing from elsewhere."""
    trouble, pages = [], []

    def open_page(client, **device):
        pages.append(page := browser.new_page(**device))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("console", lambda message: "Content Security Policy" in message.text and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(client.address) or trouble.append(request.url))
        page.goto(client.address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not trouble


def shown(page, step):
    """The folders of the photos that show, once that is the group at this step."""
    expect(page.locator(".steps [aria-current]")).to_have_text(str(step))
    return [name.split("/")[0] for name in page.locator(".tile img").evaluate_all("all => all.map((each) => each.alt)")]


def test_by_keyboard_alone_from_the_first_group_to_an_undone_lesson(own_bundle, model, site, visit):
    before = Bundle.open(own_bundle)
    with reviewing(own_bundle, site, training=model) as client:
        page, wanted = visit(client), []
        press = page.keyboard.press
        for step in range(1, 5):
            kinds = ["unknown" if kind.startswith("other") else kind for kind in shown(page, step)]
            kind = kinds[0]
            odd = [place for place, each in enumerate(kinds) if each != kind or place == 1]
            for place in odd:
                press(str(place + 1))
            wanted.append((kind, len(kinds) - len(odd)))
            press(
                "Enter"
                if page.inner_text("h1 em") == kind
                else "u"
                if kind == "unknown"
                else "asd"[CLASSES.index(kind)]
            )
        shown(page, 5)
        page.wait_for_function("() => [...document.images].every((image) => image.naturalWidth)")
        assert page.locator("aside img").count() == 6
        press("e")
        expect(page.locator("dialog img")).to_have_count(2)
        page.wait_for_function("() => [...document.querySelectorAll('dialog img')].every((i) => i.naturalWidth > 800)")
        for key in ("ArrowRight", "x", "Escape"):
            press(key)
        expect(page.locator(".tile input").nth(1)).not_to_be_checked()
        press("z")
        shown(page, 4)
        page.reload()
        shown(page, 4)
        assert [(answer["label"], len(answer["keys"])) for answer in client("state")["answers"]] == wanted[:3]

        for _ in range(4, page.locator(".steps button").count() + 1):
            press("ArrowRight")
        expect(page.locator("h1")).to_contain_text("You have answered 3 of")
        press("Enter")
        expect(page.locator("h1")).to_have_text("What would change")
        assert Bundle.open(own_bundle) == before
        press("a")
        expect(page.locator("h1")).to_have_text("No answers are waiting")
        assert (Bundle.open(own_bundle).support().lessons == 1).sum() == sum(count for _, count in wanted[:3])
        for key in ("Tab", "Tab", "Enter"):
            press(key)
        expect(page.locator(".given")).to_have_count(3)
    assert Bundle.open(own_bundle).manifest == before.manifest


def test_on_a_tablet_a_new_class_is_started_a_photo_removed_and_names_stay_text(own_bundle, task, visit, tmp_path):
    write_photos(tmp_path / "site" / HOSTILE, 20, range(12))
    bundle = own_bundle.rename(own_bundle.with_name("<b>.bundle"))
    with reviewing(bundle, tmp_path / "site", training=task / "train") as client:
        page = visit(client, **TABLET)
        assert set(shown(page, 1)) == {HOSTILE}
        page.locator(".tile label").first.tap()
        count = page.locator(".tile :checked").count()
        page.get_by_role("button", name="New class").tap()
        page.get_by_label("Type the name").fill(HOSTILE)
        page.get_by_role("button", name="Start the new class").tap()
        shown(page, 2)
        expect(page.locator("footer").get_by_role("button", name=HOSTILE)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 768

        page.get_by_role("link", name="What it knows").tap()
        removed = page.locator("details[open] img").first.get_attribute("alt")
        page.get_by_role("button", name="Remove").first.tap()
        expect(page.locator("#pending")).to_have_text("2")
        page.get_by_role("link", name="Check and apply").tap()
        expect(page.locator("main")).to_contain_text(f"unknown → {HOSTILE}")
        page.get_by_role("button", name="Apply 2 answers").tap()
        expect(page.locator("h1")).to_have_text("No answers are waiting")
        page.get_by_role("link", name="What it knows").tap()
        expect(page.locator("ol li").last).to_have_text(f"Taught: {HOSTILE} ({count})")
        sheet = client.send("/sheet").data.decode()
    support = Bundle.open(bundle).support()
    assert (Bundle.open(bundle).manifest.classes, removed in support.names) == ((*CLASSES, HOSTILE), False)
    assert ("<img" in sheet, "&lt;img" in sheet, "&lt;b&gt;.bundle" in sheet) == (False, True, True)


def test_both_rates_move_with_the_operating_point_and_the_sheet_names_the_revision(
    own_bundle, site, visit, cli, tmp_path
):
    assert cli("teach", own_bundle, "--unknown", site / "other-10").exit_code == 0
    with reviewing(own_bundle, site) as client:
        page = visit(client)
        page.get_by_role("link", name="Operating point").click()
        expect(page.locator(".setting")).to_have_text("Aim to pass 95% of known photos, as it does now")
        usual = page.locator(".box").all_inner_texts()
        page.keyboard.press("Home")
        strict = page.locator(".box").all_inner_texts()
        assert ("90% interval" in strict[1], "50.0%" in strict[0], usual[2] != strict[2]) == (True, True, True)
        page.get_by_role("button", name="Use this setting").click()
        expect(page.locator(".setting")).to_have_text("Aim to pass 50% of known photos, as it does now")
        assert page.locator(".box").all_inner_texts() == strict
        with page.expect_download() as download:
            page.get_by_role("link", name="Save the sign-off sheet").click()
        download.value.save_as(tmp_path / "sheet.html")
    bundle, sheet = Bundle.open(own_bundle), page.context.browser.new_page()
    sheet.goto((tmp_path / "sheet.html").as_uri())
    assert (bundle.manifest.calibration.accept, bundle.revision in sheet.inner_text("body")) == (0.5, True)
    assert len(re.findall(rb"/Type\s*/Page\b", sheet.pdf(format="Letter"))) == 1


def test_a_harmful_lesson_is_applied_only_when_the_person_insists(own_bundle, visit, tmp_path):
    write_photos(tmp_path / "site", 0, range(400, 424))
    with reviewing(own_bundle, tmp_path / "site") as client:
        client.settled()
        keys = [each["key"] for group in client("groups")["groups"] for each in group["photos"]]
        state = client("answer", {"keys": keys, "label": "unknown"})
        order = {"revision": state["revision"], "answers": [state["answers"][0]["id"]]}
        assert "would do harm" in client("apply", order)["error"]
        page = visit(client)
        page.get_by_role("link", name="Check and apply").click()
        page.get_by_role("button", name="apply anyway").click()
        expect(page.locator("h1")).to_have_text("No answers are waiting")
    assert Bundle.open(own_bundle).support().photos(Role.UNKNOWN).sum() == len(keys)


def test_the_token_then_progress_then_a_server_that_has_gone(own_bundle, site, visit, monkeypatch):
    go_on, rows = threading.Event(), Site.rows
    monkeypatch.setattr(Site, "rows", lambda *arguments: go_on.wait(60) and rows(*arguments))
    with reviewing(own_bundle, site, token="long enough") as client:
        page = visit(client)
        for token in ("wrong", "long enough"):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("body")).to_contain_text("not the token" if token == "wrong" else "31% done")
        go_on.set()
        shown(page, 1)
        expect(page.locator(".hint")).to_contain_text("--training")
        expect(page.locator(".hint")).to_be_visible()
    expect(page.locator("main")).to_contain_text("Your answers so far are kept")


def test_nothing_to_ask_and_nothing_to_read(own_bundle, task, visit, tmp_path):
    with reviewing(own_bundle, task / "train") as client:
        expect(visit(client).locator("h1")).to_have_text("There is nothing to ask")
    with reviewing(own_bundle, shutil.copy(own_bundle / "bundle.json", tmp_path / "broken.jpg")) as client:
        expect(visit(client).locator("main")).to_contain_text("broken.jpg, can be read")
