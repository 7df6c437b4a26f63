"""Use the built site in Chromium. `make test-site` runs this file, and `make test` does not."""

import functools
import http.server
import random
import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from cutegemm.cli import main
from cutegemm.lab.calculator.functions import FUNCTIONS
from website.build import SITE

SCREENS = {
    "desktop": {"viewport": {"width": 1366, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True},
}
NOTE = "03-tiled-mma/index.html"
CALCULATOR = "website/calculator.html"

expect.set_options(timeout=60_000)  # Python takes a while to start on a busy machine


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        """The log would go to standard error, where the tests read the command's messages."""


@pytest.fixture(scope="module")
def home():
    """The site's address. It is below the host's root, as on GitHub Pages."""
    handler = functools.partial(QuietHandler, directory=SITE.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SITE.name}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def tab(browser, home, screen):
    """A tab in which no script may fail, and every request must be one that the site answers."""
    faults = []
    with browser.new_context(base_url=home, **SCREENS[screen]) as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda r: r.url.startswith(home) or faults.append(r.url))
        context.on("response", lambda r: r.status < 400 or faults.append(r.url))
        yield context.new_page()
    assert not faults


@pytest.fixture(params=SCREENS)
def page(browser, home, request):
    yield from tab(browser, home, request.param)


@pytest.fixture(scope="module")
def calculator(browser, home):
    for page in tab(browser, home, "desktop"):
        page.goto(CALCULATOR)
        expect(page.locator("#facts")).to_contain_text("32 threads")
        yield page


def draw(page, expression):
    """Returns the page's message, its facts, and the text of its cells."""
    return page.evaluate(
        """async (expression) => {
          const byId = (id) => document.getElementById(id);
          byId("expression").value = expression;
          byId("expression").form.requestSubmit();
          while (byId("grid").ariaBusy === "true" && byId("unavailable").hidden)
            await new Promise((resolve) => setTimeout(resolve));
          const text = (cell) => cell.textContent.replace("\\n", "");
          const texts = (row) => [...row.cells].slice(1).map(text);
          const rows = [...byId("grid").querySelectorAll("tr")].slice(1).map(texts);
          const message = `${byId("error").textContent}\\n${byId("place").textContent}`;
          return [message.trimEnd(), byId("facts").textContent, rows];
        }""",
        expression,
    )


def command(capsys, expression, *options):
    """The same three from `cutegemm layout`."""
    capsys.readouterr()
    main(["layout", *options, "--", expression])
    out, err = capsys.readouterr()
    facts, _, grid = out.partition("\n\n")
    rows = [line.split()[1:] for line in grid.splitlines()[1:]]
    return [err.removeprefix("cutegemm layout: ").rstrip("\n"), facts, rows]


def test_a_choice_of_tab_holds_on_every_page(page):
    page.goto(NOTE)
    shown = page.locator(".tabbed-block:visible")
    expect(shown.first).to_contain_text("tiled_mma.cu")
    page.locator(".tabbed-labels").first.get_by_text("DSL").click()
    expect(shown.last).to_contain_text("cute.autovec_copy")
    page.goto("zh/" + NOTE)
    expect(shown.first).to_contain_text("cute.make_tiled_mma")
    shown.first.get_by_role("link", name="cutedsl_tiled_mma.py").click()
    expect(page.locator("article")).to_contain_text("@cute.kernel")


@pytest.mark.parametrize(
    ("language", "query", "found"),
    [("", "bank conflict", "#bank-conflict"), ("zh/", "寄存器压力", "#register-pressure")],
)
def test_search(page, home, language, query, found):
    page.goto(language + "index.html")
    page.locator(".md-search__button:visible, .md-header__button[for=__search]:visible").click()
    page.get_by_role("combobox").fill(query)
    page.locator(f"ol a[href*='{found}']").first.click()
    expect(page).to_have_url(re.compile(f"{home}{language}[^/]+/[^/]*{found}"))


def test_the_language_switch_keeps_the_page_and_the_heading(page, home):
    page.goto(NOTE + "#the-permutation")
    page.get_by_role("link", name="中文", exact=True).click()
    expect(page).to_have_url(f"{home}zh/{NOTE}#the-permutation")
    expect(page.locator("#the-permutation")).to_contain_text("置换")
    expect(page.locator(".translation")).to_contain_text("模型")
    page.get_by_role("link", name="English", exact=True).click()
    expect(page).to_have_url(f"{home}{NOTE}#the-permutation")


def test_figures_show_in_both_themes_and_the_page_fits_the_screen(page):
    for language, red in (("", range(240, 256)), ("zh/", range(40))):
        page.goto(language + "06-block-copy/index.html")
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert int(re.findall(r"\d+", colour)[0]) in red
        widths = page.locator("article img").evaluate_all("all => all.map(i => i.naturalWidth)")
        assert widths and all(widths)
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        page.locator("[data-md-component=palette] label:visible").click()


def expressions():
    """The manual's, some that need 64 bits (a browser's NumPy prefers 32), and random ones."""
    manual = (SITE.parents[1] / "docs" / "layout.md").read_text()
    yield from re.findall(r'cutegemm layout "([^"]+)"', manual)
    yield from ("(2,2):(4294967296,-1099511627776)", "S<3,40,3> o (8,2):(8796093022208,1)")
    yield from ("mma_A(m16n8k16, (2,2,1), (32,32,16))", "mma_B(m16n8k32)", "mma_C(m64n24k16)")
    yield from ("ldmatrix_src(2)", "ldmatrix_dst(4)", "tiled_copy((4,8):(8,1), (1,8))")
    yield from ("tv((4,2):(1,8), (4,4))", "tv((4,2):(1,8), (2,2))", "mma_B(m64n8k16)")
    rng = random.Random(0)

    def layout():
        shape, stride = rng.choices((1, 2, 3, 4), k=2), rng.choices((0, 1, 2, 4, 8, 16), k=2)
        return f"{tuple(shape)}:{tuple(stride)}"

    for name, function in FUNCTIONS.items():
        for _ in range(4):
            yield f"{name}({', '.join(layout() for _ in function.parameters.split())})"


def test_the_page_answers_as_the_command_does(calculator, capsys):
    drawn = 0
    for expression in expressions():
        expected = command(capsys, expression)
        if "too large to draw" not in expected[1]:
            assert draw(calculator, expression) == expected, expression
            drawn += bool(expected[2])
    assert drawn > 40


def test_a_large_grid_shows_its_corner(calculator, capsys):
    large = "(8589934592,4):(1,8589934592)"
    assert draw(calculator, large) == command(capsys, large, "--window", "128", "128")


@pytest.mark.parametrize(
    "text", ["", "(4,8):(8", "<img src=x onerror=alert(1)>", "4 </div><b>", "（4，8）", "(" * 2000]
)
def test_bad_input_gets_the_commands_message_and_stays_text(calculator, capsys, text):
    message, facts, rows = draw(calculator, text)
    assert message and [message, facts, rows] == command(capsys, text)
    expect(calculator.locator("#error")).to_be_visible()
    assert calculator.locator("#error *, #place *").count() == 0


def test_hovering_and_the_arrow_keys_name_the_holders(calculator):
    calculator.get_by_role("link", name="mma_A(m16n8k16, (2,2,1), (32,32,16))").click()
    expect(calculator.locator("#facts")).to_contain_text("128 threads")
    calculator.locator("#grid tr").nth(2).locator("td").nth(2).hover()
    pointed = calculator.locator("#pointed")
    expect(pointed).to_have_text("(1,2) is held by T5 V0 (warp 0, lane 5), T69 V0 (warp 2, lane 5)")
    expect(calculator.locator("#grid .related")).to_have_count(7)
    calculator.locator("#grid").press("ArrowRight")
    expect(pointed).to_contain_text("(1,3) is held by T5 V1")


def test_a_linked_expression_can_be_tapped_on_a_phone_in_chinese(browser, home):
    for page in tab(browser, home, "phone"):
        page.goto(f"zh/{CALCULATOR}?layout=S<3,3,3> o (8,64):(64,1)")
        expect(page.locator("#facts")).to_contain_text("size 512")
        page.locator("#grid tr").nth(6).locator("td").nth(19).tap()
        expect(page.locator("#pointed")).to_have_text("(5,19) is index 157, at offset 379")
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_a_failed_download_gets_a_message(browser, home):
    with browser.new_context() as context:
        context.route("**/*.wasm", lambda route: route.abort())
        page = context.new_page()
        page.goto(home + CALCULATOR)
        expect(page.locator("#unavailable")).to_be_visible()
