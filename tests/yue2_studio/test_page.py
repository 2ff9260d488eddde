import shutil
from difflib import SequenceMatcher

import pytest
from playwright.sync_api import expect, sync_playwright

import yue2_score
from tests.support import read_json
from tests.yue2_studio.serving import BROKEN, TUNE, running, tiny

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title=1"><b id="bold">'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """It may log no error, and ask no other host for anything."""
    with browser.new_context(viewport={"width": 1366, "height": 800}) as context:
        context.set_default_timeout(120_000)
        page, faults = context.new_page(), []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield page
        assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def wait_for_sound(page, player):
    page.wait_for_function(
        "audio => audio.currentTime > 0.2", arg=page.wait_for_selector(f"#{player}", state="attached")
    )


def opened(page, server):
    return server.get(f"/api/songs/{page.url.partition('#')[2]}").json()


def test_a_musician_creates_edits_renders_plays_and_covers(nano, page, tmp_path):
    page.goto(nano.address)
    page.get_by_label("Title").fill("Tide")
    page.get_by_label("Lyrics").fill("[Verse]\n[Chorus]")
    button(page, "Compose").click()
    expect(page.get_by_alt_text("The engraved score")).to_be_visible()
    expect(button(page, "Compose anew")).to_be_visible()

    button(page, "Edit").click()
    editor = page.get_by_label("The score as ABC")
    assert "% chorus" in editor.input_value()
    editor.fill(BROKEN)
    expect(page.get_by_role("alert")).to_contain_text("Line 11, bar 2")
    expect(page.locator(".broken")).to_have_text("11")
    expect(button(page, "Render")).to_be_disabled()
    editor.fill(TUNE)
    page.reload()
    button(page, "Preview").click()
    wait_for_sound(page, "preview")
    button(page, "Render").click()
    wait_for_sound(page, "song")
    first = opened(page, nano)
    assert (first["title"], first["abc"]) == ("Tide", TUNE)

    button(page, "A semitone up").dblclick()
    expect(page.get_by_role("status", name="Key")).to_have_text("D")
    button(page, "Edit").click()  # Which must not hide "Open a file" from the new songs below.
    page.keyboard.press("Control+Enter")
    expect(page.get_by_label("Versions")).to_contain_text("Edit of 1")
    expect(page.get_by_label("Versions")).to_contain_text("2 semitones")
    wave = page.locator(".wave")
    wave.drag_to(wave, source_position={"x": 100, "y": 9}, target_position={"x": 250, "y": 9})
    button(page, "Retake").click()
    expect(page.get_by_label("Versions")).to_contain_text("Retake of 2")
    button(page, "Extend").click()
    button(page, "Extend the song").click()
    expect(page.get_by_label("Versions")).to_contain_text("Extension of 3")
    assert opened(page, nano)["seconds"] > first["seconds"]

    page.get_by_label("Versions").get_by_text("First take").click()
    expect(page.get_by_role("status", name="Key")).to_have_text("C")
    for name, file in {"Score as MIDI": "tide.mid", "Audio as MP3": "tide.mp3"}.items():
        button(page, "Download").click()
        with page.expect_download() as download:
            page.get_by_text(name).click()
        download.value.save_as(tmp_path / file)
    assert yue2_score.load(tmp_path / "tide.mid").to_abc() == TUNE

    for file in ("tide.mid", "tide.mp3"):
        page.get_by_role("link", name="New song").click()
        page.get_by_label("Open a file").set_input_files(tmp_path / file)
        expect(page.get_by_label("Title")).to_have_value("tide")
        page.get_by_label("Style").fill("dance")
        button(page, "Render").click()
        expect(button(page, "Extend")).to_be_visible()
        cover = opened(page, nano)
        pitches = [[note.pitch for note in yue2_score.Score.from_abc(abc).vocal] for abc in (cover["abc"], TUNE)]
        assert cover["style"] == "dance"
        assert SequenceMatcher(None, *pitches).ratio() > 0.8


def test_titles_and_lyrics_are_shown_as_text(server, page):
    song = server.result(title=MARKUP, style=MARKUP, lyrics=MARKUP, abc=TUNE.replace("% verse", "% <b>"))["song"]
    assert read_json(server.library / song / "request.json")["lyrics"] == MARKUP
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{server.address}/#{song}")
    expect(page.get_by_label("Lyrics")).to_have_value(MARKUP)
    expect(page.get_by_alt_text("The engraved score")).to_be_visible()
    button(page, "Open the library").press("Enter")
    expect(page.locator(".song b").first).to_have_text(MARKUP)
    assert (page.locator("#bold").count(), page.title()) == (0, f"{MARKUP} · YuE2 Studio")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.goto(f"{server.address}/docs")
    expect(page.get_by_text("/api/recordings").first).to_be_visible()


def test_nothing_typed_or_asked_for_is_lost_to_undo_another_tab_or_another_song(server, page):
    song = server.result(style="elsewhere")["song"]
    page.goto(server.address)
    page.get_by_label("Open a file").set_input_files({"name": "a.abc", "mimeType": "", "buffer": TUNE.encode()})
    button(page, "Edit").click()
    editor, typed = page.get_by_label("The score as ABC"), TUNE.replace("c8z8", "e8z8")
    editor.fill(typed)
    for name, abc in [("Undo", TUNE), ("Undo", ""), ("Redo", TUNE), ("Redo", typed)]:
        button(page, name).click()
        expect(editor).to_have_value(abc)

    other = page.context.new_page()
    other.goto(server.address)
    other.get_by_label("Style").fill("from the other tab")
    other.close()
    expect(page.get_by_label("Style")).to_have_value("from the other tab")

    leave = lambda route: (page.goto(f"{server.address}/#{song}"), route.continue_())  # noqa: E731
    page.route("**/api/jobs", leave, times=1)
    button(page, "Compose anew").click()
    page.get_by_role("link", name="Open it").click()
    expect(button(page, "Undo")).to_be_enabled()
    assert editor.input_value() != typed
    button(page, "Undo").click()
    expect(editor).to_have_value(typed)


def test_a_streamed_song_sounds_before_it_is_done_and_can_be_cancelled(page, model_dir, vae_dir, tmp_path):
    token = {"YUE2_STUDIO_TOKEN": "0123456789abcdef"}
    with running(tmp_path / "songs", *tiny(model_dir, vae_dir, tmp_path, 20_000), env=token) as server:
        page.goto(f"{server.address}/?token={token['YUE2_STUDIO_TOKEN']}")
        page.get_by_text("Options").click()
        page.get_by_label("Play while it renders").check()
        button(page, "Render").click()
        expect(page.get_by_text("Playing while it renders")).to_be_visible()
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("progressbar")).to_have_count(0)
        (job,) = page.request.get(f"{server.address}/api/jobs").json()
        assert job["state"] == "cancelled"
        page.close()
