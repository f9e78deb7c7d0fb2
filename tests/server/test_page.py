"""The web page in headless Chromium. All tests share one browser and one tab."""

import shutil
from typing import get_args

import pytest
from factories import make_correct_sentence, make_incorrect_sentence, make_toy_pairs
from playwright.sync_api import expect, sync_playwright

from tulkur import Translator
from tulkur.correction.edits import EditType
from tulkur.pipeline.evaluation import COMPARISON_HEADER
from tulkur.reports.charts import render_svg
from tulkur.reports.render import render_template
from tulkur.translation.checks import FLAG_DESCRIPTIONS

WIDTH = 340
SOURCES = [source for source, _ in make_toy_pairs(3, seed=5)]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser_tab():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser.new_page(
            viewport={"width": WIDTH, "height": 700},
            permissions=["clipboard-read", "clipboard-write"],
            reduced_motion="reduce",
        )


@pytest.fixture
def page(browser_tab, server):
    """A phone-width page. Checks for overflow, script errors and requests to other hosts."""
    page = browser_tab
    problems = []

    def check_request(request):
        if not request.url.removeprefix("blob:").startswith("http://127.0.0.1:"):
            problems.append(request.url)

    def record_error(error):
        problems.append(error)

    page.on("pageerror", record_error)
    page.on("request", check_request)
    open_page(page, server)
    yield page
    page_width = page.evaluate("sessionStorage.clear(), document.documentElement.scrollWidth")
    page.unroute_all(behavior="ignoreErrors")
    page.remove_listener("pageerror", record_error)
    page.remove_listener("request", check_request)
    assert page_width <= WIDTH and not problems


@pytest.fixture(scope="module")
def n_best_lists(toy_run):
    results = Translator(toy_run).stream(SOURCES, alternatives=3)
    return [[translation.text for translation in translations] for translations in results]


def open_page(page, server):
    page.goto(server.url)
    expect(page.get_by_role("tab", name="Translate")).to_be_visible()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def read_clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def build_response(source, *translations):
    sentence = {"source": source, "sourceOffset": 0, "targetOffset": 0}
    sentence["translations"] = [{"links": [[0, 0]]} | fields for fields in translations]
    return {"translatedText": translations[0]["text"], "sentences": [sentence]}


def fill_draft(page, text, edit_count):
    page.get_by_role("tab", name="Correct").click()
    page.locator("#draft").fill(text)
    expect(page.locator("#edits li")).to_have_count(edit_count)


def test_each_sentence_has_alternatives_and_aligned_words_by_keyboard(page, n_best_lists):
    (first, *_), (second, alternative, *_), _ = n_best_lists
    target = page.locator("#target")
    press_keys(page, *["Tab"] * 4)
    page.keyboard.insert_text(f"😀\n{SOURCES[0]}\n{SOURCES[1]}")
    expect(target).to_have_text(f"😀\n{first}\n{second}")
    press_keys(page, "Tab", "Tab", "ArrowDown", "ArrowDown", "Tab", "Enter")
    expect(target).to_have_text(f"😀\n{first}\n{alternative}")
    press_keys(page, "ArrowRight", "ArrowRight")
    expect(target.locator(".linked")).to_have_text(alternative.split()[1])
    assert page.locator("#source-highlight mark").text_content() in SOURCES[1].split()
    assert (
        page.locator("#source-highlight").bounding_box() == page.locator("#source").bounding_box()
    )

    press_keys(page, "Control+a", "Control+c")
    assert read_clipboard(page) == f"😀\n{first}\n{alternative}"


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_the_copy_button(page, n_best_lists, has_clipboard_api):
    page.evaluate("navigator.clipboard.writeText('')")
    if not has_clipboard_api:
        page.evaluate("Object.defineProperty(navigator, 'clipboard', {configurable: true})")
    page.locator("#source").fill(SOURCES[0])
    expect(page.locator("#copy-target")).to_be_enabled()
    press_keys(page, "Tab", "Enter")
    expect(page.locator("#copy-target")).to_have_text("Copied")
    page.evaluate("delete navigator.clipboard")
    assert read_clipboard(page) == n_best_lists[0][0]


def test_a_failure_is_shown_beside_the_stale_result_and_retried(page, n_best_lists):
    status = page.locator("#translate-status")
    page.locator("#source").fill(SOURCES[0])
    expect(page.locator("#target")).to_have_text(n_best_lists[0][0])
    page.locator("#source").fill("a b " * 25_001)
    expect(status).to_contain_text("the limit is 100,000")
    expect(status).to_be_in_viewport(ratio=1)
    expect(page.locator("#target-label")).to_have_text("Previous translation")
    expect(page.locator("#copy-target")).to_be_disabled()
    page.get_by_role("tab", name="Correct").click()
    page.get_by_role("tab", name="Translate").click()
    expect(status).to_contain_text("the limit is 100,000")

    page.route("**/translate", lambda route: route.abort())
    page.locator("#source").fill(SOURCES[1])
    expect(status).to_contain_text("cannot be reached. Retrying")
    page.unroute_all()
    expect(page.locator("#target")).to_have_text(n_best_lists[1][0])
    expect(page.locator("#target-label")).to_have_text("Translation")
    expect(status).to_be_empty()


def test_a_hang_shows_progress_and_times_out(page, n_best_lists):
    status = page.locator("#translate-status")
    page.evaluate(
        """() => {
            const setTimer = setTimeout;
            window.setTimeout = (callback, delay) => {
                if (delay === 15000) window.expireRequest = callback;
                else return setTimer(callback, delay);
            };
        }"""
    )
    page.route("**/translate", lambda route: None, times=1)
    with page.expect_request("**/translate"):
        page.locator("#source").fill(SOURCES[0])
    expect(status).to_have_text("Translating…")
    assert page.evaluate(
        """async () => {
            expireRequest();
            await new Promise((resolve) => setTimeout(resolve));
            return document.getElementById("translate-status").textContent;
        }"""
    ).startswith("Failed: the server did not answer within 15 s")
    expect(page.locator("#target")).to_have_text(n_best_lists[0][0])


def test_back_and_reload_keep_the_language_the_result_and_the_key(
    page, server, n_best_lists, monkeypatch
):
    settings = server.service.settings.replace(api_key="secret")
    monkeypatch.setattr(server.service, "settings", settings)
    page.locator("#direction").select_option("en:ar")
    page.locator("#source").fill(SOURCES[0])
    expect(page.locator("#translate-status")).to_contain_text("API key")
    page.locator("#key").fill("secret")
    page.locator("#alternatives button").first.click()
    page.get_by_role("link", name="API").click()
    expect(page.get_by_role("heading", name="Errors")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH
    for navigate in (page.go_back, page.reload):
        navigate()
        expect(page.locator("#target")).to_have_text(n_best_lists[0][1])
        expect(page.locator("#direction")).to_have_value("en:ar")
    assert page.evaluate("[localStorage.length, document.cookie, location.search]") == [0, "", ""]


def test_right_to_left_text_and_markup_stay_text(page):
    text = "مرحبا <img src=x onerror=alert(1)> " + "ب" * 200
    match = {"source": text, "target": text, "matchRate": 80, "memory": text}
    best = {"text": text, "origin": "fuzzy", "matchRate": 80, "matches": [match]}
    response = build_response("שלום", best, {"text": f"{text}."})
    page.route("**/translate", lambda route: route.fulfill(json=response))
    page.locator("#source").fill("שלום")
    expect(page.locator("#target")).to_have_text(text)
    for selector in ("#source", "#source-highlight", "#target", "#alternatives button"):
        expect(page.locator(selector)).to_have_css("direction", "rtl")
    press_keys(page, "Tab", "Tab", "ArrowLeft", "ArrowLeft")
    expect(page.locator("#target .linked")).to_have_text("<img")
    expect(page.locator("img")).to_have_count(0)


def test_flags_and_confidence_follow_the_selected_translation(page):
    response = build_response(
        "1",
        {"text": "a", "flags": ["signs", "names"], "confidence": 0.7},
        {"text": "b", "confidence": 0.9},
        {"text": "c", "confidence": 0.2},
    )
    page.route("**/translate", lambda route: route.fulfill(json=response))
    page.locator("#source").fill("1")
    quality = page.locator("#quality")
    expect(quality).to_contain_text(f"{FLAG_DESCRIPTIONS['signs']}; {FLAG_DESCRIPTIONS['names']}")
    page.get_by_role("button", name="c", exact=True).click()
    expect(quality).to_contain_text("the confidence is low")
    page.get_by_role("button", name="b", exact=True).click()
    expect(quality).to_have_text("Confidence 90%")


def test_a_post_edit_becomes_a_memory_match(page, memory_server):
    open_page(page, memory_server)
    page.locator("#source").fill("Print the page")
    page.get_by_text("Edit and save").click()
    page.locator("#post-edit-text").fill("Seite drucken")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#target")).to_have_text("Seite drucken")
    expect(page.locator("#matches")).to_contain_text("100% match in edits.jsonl")


def test_a_file_is_translated_and_downloaded(page, n_best_lists):
    page.get_by_role("tab", name="File").click()
    file = {"name": "a.b.md", "mimeType": "text/plain", "buffer": f"# {SOURCES[0]}\n".encode()}
    page.locator("#upload").set_input_files(file)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "a.b.de.md"
    assert download.value.path().read_text() == f"# {n_best_lists[0][0]}\n"
    page.locator("#upload").set_input_files(file | {"name": "a.pdf"})
    expect(page.locator("#file-status")).to_contain_text("no supported format")
    expect(page.locator("#download")).to_be_hidden()


def test_the_build_report_fits_a_phone(page):
    rows = [["initial model", "24.1", "51.0", "12,000", "1,060,506,624"]]
    context = {"comparison_header": COMPARISON_HEADER, "comparison_rows": rows}
    context |= {"example_header": COMPARISON_HEADER, "example_rows": rows, "step_rows": rows}
    context |= {"test_size": 1, "min_reliable_test_size": 2, "summary": [], "general_rows": []}
    context |= {"rejections": None, "learning_curves": render_svg(900, 200, "")}
    report = render_template("build.html", title="Build", corpus_name="a" * 99, **context)
    page.route("**/report.html", lambda route: route.fulfill(body=report, content_type="text/html"))
    page.goto(f"{page.url}report.html")
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH


def test_edits_are_decided_one_by_one_and_undone(page):
    wrong, right = (
        [make_sentence(seed) for seed in (1, 2, 3)]
        for make_sentence in (make_incorrect_sentence, make_correct_sentence)
    )
    draft = page.locator("#draft")
    fill_draft(page, "😀 " + "\n".join(wrong), 3)
    assert page.locator("#edits .badge").first.inner_text() in get_args(EditType)
    page.get_by_role("button", name="Accept").first.dblclick()
    expect(page.locator("#edits li")).to_have_count(2)
    press_keys(page, "Tab", "Enter", "Enter")
    expect(draft).to_have_value(f"😀 {right[0]}\n{wrong[1]}\n{right[2]}")
    page.locator("#copy-draft").click()
    expect(page.locator("#copy-draft")).to_have_text("Copied")
    assert read_clipboard(page) == draft.input_value()
    page.locator("#undo").click()
    press_keys(page, "Control+z", "Control+z")
    expect(draft).to_have_value("😀 " + "\n".join(wrong))
    expect(page.locator("#edits li")).to_have_count(3)


def test_a_rejection_hides_only_its_own_suggestion(page):
    sentence = make_incorrect_sentence(1)
    fill_draft(page, f"{sentence}\n{sentence}", 2)
    page.get_by_role("button", name="Reject").first.click()
    page.locator("#draft").press("Control+Home")
    page.keyboard.insert_text(f"{sentence}\n")
    expect(page.locator("#edits li")).to_have_count(2)
    page.reload()
    expect(page.locator("#edits li")).to_have_count(2)
    page.get_by_role("button", name="Accept").first.focus()
    press_keys(page, "Enter", "Enter")
    corrected = make_correct_sentence(1)
    expect(page.locator("#draft")).to_have_value(f"{corrected}\n{sentence}\n{corrected}")
