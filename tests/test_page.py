"""The report's figures and index.html: their content, and the page's behavior in Chromium and Firefox."""

import copy
import re
from io import BytesIO

import browsers
import numpy as np
import pytest
from conftest import CHEETAH, ROOT, new_agent
from PIL import Image

import acbvae
import traverse
from acbvae_kit import runtime
from acbvae_kit.data import sources
from acbvae_kit.evaluation import rollouts
from acbvae_kit.evaluation.evaluation_set import EvaluationSet
from acbvae_kit.rendering import images, plots, state_renderer
from acbvae_kit.report import page, verdicts
from acbvae_kit.report.figures import Figures

PHONE, PHONE_LANDSCAPE, LAPTOP, PROJECTOR = (390, 844), (844, 390), (1280, 720), (1920, 1080)


def create_report(agent, step_count):
    """Run the experiments on a few states, with given episode returns in place of whole episodes."""

    def run_episodes(agent, act, condition_count, seed, count, offset=0):
        returns = np.arange(condition_count, 0, -1.0)[:, None].repeat(count, axis=1)
        return returns, np.zeros(returns.shape, bool), 10**6

    sources.reopen_source(agent.eval())
    with pytest.MonkeyPatch.context() as patch, runtime.configure_torch(agent, 0):
        patch.setattr(traverse, "run_episodes", run_episodes)
        for module in ("traverse", "acbvae_kit.report.figures"):
            patch.setattr(f"{module}.limit_row_count", lambda *_, **__: 6)
        run = rollouts.record_rollout(agent, rollouts.make_exploration_policy(agent), 2, step_count, seed=0)
        report = traverse.run_experiments(agent, EvaluationSet(agent, run.data, 0), None)
        report.html = report.render_files()["index.html"].decode()
    return report


@pytest.fixture(scope="module")
def cheetah():
    return create_report(acbvae.load(CHEETAH), 100)


@pytest.fixture(scope="module")
def breakout():
    return create_report(acbvae.load(ROOT / "pretrained" / "Breakout.pt"), 30)


@pytest.fixture(scope="module")
def seaquest():
    """Its 18 actions make the widest page."""
    return create_report(new_agent("SeaquestNoFrameskip-v4", latents=21, hidden=16, channels=2), 20)


@pytest.fixture(scope="module")
def sprites():
    return create_report(acbvae.load(ROOT / "pretrained" / "DSpritesColor-v0.pt"), 30)


def decode_image(file):
    return np.array(Image.open(BytesIO(file)).convert("RGB")).astype(int)


def redraw(report, **changes):
    """Draw a report's figures again with some of its results replaced, and without recording videos."""
    with pytest.MonkeyPatch.context() as patch:
        for method in ("record_videos", "draw_policy", "draw_open_loop"):
            patch.setattr(Figures, method, lambda *_: None)
        return Figures(report.renderer, report.sample, report.results | changes, report.examples, None)


# ---------------------------------------------------------------------------------------------
# Content


def test_page_is_one_offline_file_and_notebook_view_has_no_script(breakout):
    assert set(re.findall(r'(?:src|href)="(#|\w+)', breakout.html)) == {"data", "#"}
    assert not re.search("<script|<style", breakout._repr_html_()) and repr(breakout).isascii()
    assert breakout._repr_html_().count("<img") == len(breakout.figures)


def test_user_text_is_escaped(cheetah):
    text, report = '"><x-y>{{ 7 * 7 }}', copy.copy(cheetah)
    report.renderer = renderer = copy.copy(cheetah.renderer)
    renderer.latent_names, renderer.action_names = [f"{text}{i}" for i in range(18)], [f"{text}{i}" for i in range(6)]
    renderer.observation_names, renderer.noise_note = [text] * 17, text
    figures, answers = redraw(report), [verdicts.Answer(text, text, [(text, text), (text, "")])] * 3
    for html in (page.render_page(figures, answers), page.render_template("notebook.html", figures, answers=answers)):
        assert "<x-y>" not in html and "&#34;&gt;&lt;x-y&gt;{{ 7 * 7 }}" in html


def test_real_and_predicted_effects_share_one_scale(cheetah):
    tables = cheetah.drawn.heat_maps["effects.png"]
    for table, key in zip(tables, ("real", "predicted"), strict=True):
        assert table.values.tolist() == cheetah.results["action_effects"][key]
        assert (table.rows[0], table.columns[2]) == ("back thigh", "back thigh angle")
    assert tables[0].scale == tables[1].scale == max(abs(table.values).max() for table in tables)


def test_effect_maps_of_images_show_sign_and_position(sprites):
    maps = np.zeros((1, 64, 64, 3))
    maps[0, :32, :, 1], maps[0, 32:, :, 2] = 0.5, -0.5
    tile = sprites.drawn.render_maps(maps, scale=0.5)[0]
    assert [tile[10, 10].tolist(), tile[-10, 10].tolist()] == plots.map_colors(np.array([1, -1])).tolist()
    assert "effects.png" in sprites.figures


def test_prediction_chart_shows_whole_frame_and_changed_pixel_errors(breakout, monkeypatch):
    calls = []
    monkeypatch.setattr(plots, "plot_bars", lambda charts, *_: calls.append(charts))
    redraw(breakout)
    for title, key in (("whole frame", "random_action_error"), ("changed pixels", "random_action_error_on_changes")):
        assert calls[-1][f"Random actions, {title}: MSE"] == [
            breakout.results[key][name] for name in ("model", *verdicts.BASELINES)
        ]


def test_inactive_latents_are_folded_and_left_out_of_the_traversal_figure(sprites, monkeypatch):
    labels, plot_image_grid = [], plots.plot_image_grid
    monkeypatch.setattr(plots, "plot_image_grid", lambda *args: labels.append(args[1]) or plot_image_grid(*args))
    kl = [1.0] * 4 + [0.01] * (sprites.agent.n - 4)
    figures = redraw(sprites, latents=sprites.results["latents"] | {"kl": kl})
    assert [[name[:2] for name in rows] for rows in labels if "μ" in rows[0]] == [["μ1", "μ2", "μ3", "μ4"]]
    visible, folded = page.render_page(figures, sprites.answers).split("Latents with almost no effect")
    assert (visible.count("<article"), folded.count("<article")) == (4, sprites.agent.n - 4)


@pytest.mark.parametrize(("mapped_count", "expected"), [(4, [2]), (0, [])])
def test_policy_bar_is_highlighted_only_beside_its_mapped_latent(breakout, monkeypatch, mapped_count, expected):
    calls, render_bars = [], plots.render_bars
    monkeypatch.setattr(plots, "render_bars", lambda *args, size: calls.append(args[3]) or render_bars(*args, size))
    monkeypatch.setattr(breakout.drawn, "mapped_count", mapped_count)
    breakout.drawn.render_strip(2)
    assert calls == [expected] * 9


def test_each_mapped_sweep_of_the_cheetah_is_visible(cheetah):
    for i in range(6):
        first, *_, last = (tile.astype(int) for tile in cheetah.drawn.sweeps[i])
        assert (abs(first - last).max(2) > 100).mean() > 0.02, i
    assert len(decode_image(cheetah.figures["traversal.png"])) < 10 * (len(first) + 4)  # not all 18 rows


def test_color_page_says_that_the_hue_advances(sprites, breakout):
    start = sprites.html.split('<div class="start">')[1].split("<details")[0]
    assert state_renderer.HUE_NOTE in start and state_renderer.HUE_NOTE not in breakout.html
    row = sprites.examples["start_row"]
    assert page.to_data_uri(sprites.sample.data.obs[row]) in start


def test_model_that_cannot_decode_latents_gets_a_page_without_sweeps():
    class DifferenceAgent(acbvae.Agent):
        def forward(self, s, a):
            prediction = super().forward(s, a)
            return prediction._replace(next_s=s + prediction.next_s)

    report = create_report(new_agent("Pendulum-v1", model=DifferenceAgent, hidden=16), 20)
    assert "cannot be swept" in report.html and "<article" not in report.html
    assert {"effects.png", "prediction.png"} <= set(report.figures) and "traversal.png" not in report.figures


# ---------------------------------------------------------------------------------------------
# Behavior in a browser


@pytest.fixture(scope="module", params=[browsers.Chromium, browsers.Firefox])
def browser(request):
    yield (instance := request.param())
    instance.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a report as a file. An error in the page's script fails the test."""

    def open_page(html, size=LAPTOP):
        recorder = "<script>window.errors = []; addEventListener('error', e => errors.push(e.message))</script>"
        (file := tmp_path / "index.html").write_text(html.replace("<main>", recorder + "<main>"), encoding="utf-8")
        browser.open("about:blank")
        browser.resize(*size)
        browser.open(file.as_uri())

    yield open_page
    assert not browser.evaluate("window.errors ?? []")


def select_all(selector):
    return f"[...document.querySelectorAll('{selector}')]"


def open_all_sections(browser):
    browser.evaluate(f"{select_all('details')}.forEach(x => x.open = true)")


def get_card_states(browser):
    """Return, by latent name: the slider's index, the visible frames, the displayed value and the spoken value."""
    return browser.evaluate(f"""Object.fromEntries({select_all(".card")}.map(card => {{
        const slider = card.querySelector("input"), frames = [...card.querySelector(".frames").children];
        const visible = frames.flatMap((frame, k) => frame.hidden ? [] : [k]);
        const value = card.querySelector("output").value;
        return [slider.ariaLabel, [slider.valueAsNumber, ...visible, value, slider.ariaValueText]];
    }}))""")


def get_expected_states(report, first_index=4):
    """The same when the first card's slider is at `first_index` and the others are in the middle."""
    states = {}
    for i, values in zip(report.drawn.shown, report.results["sweep_values"].values(), strict=True):
        k = first_index if i == report.drawn.effective[0] else 4
        states[report.renderer.latent_names[i]] = [k, k, *[plots.format_decimal(values[k])] * 2]
    return states


def press_on(browser, selector, key):
    browser.evaluate(f"document.querySelector('{selector}').focus()")
    browser.press(key)


def test_sliders_start_at_own_mu_and_all_reset(browser, open_page, cheetah):
    open_page(cheetah.html)
    assert get_card_states(browser) == get_expected_states(cheetah)
    middle = [values[4] for values in cheetah.results["sweep_values"].values()]
    assert middle == pytest.approx(cheetah.sample.mu[cheetah.examples["start_row"]], abs=1e-3)
    for selector in (".card input", ".video input"):
        press_on(browser, selector, "End")
    assert get_card_states(browser) == get_expected_states(cheetah, 8)
    assert browser.evaluate("document.querySelector('.video img').hidden")
    browser.click("#reset")
    assert get_card_states(browser) == get_expected_states(cheetah)
    assert browser.evaluate(f"{select_all('.video')}.every(x => x.querySelector('input').value == 0)")
    assert not browser.evaluate("document.querySelector('.video img').hidden")


def test_sliders_and_frames_agree_after_back(browser, open_page, cheetah):
    open_page(cheetah.html.replace(' autocomplete="off"', ""))  # some browsers ignore this attribute
    press_on(browser, ".card input", "Home")
    browser.open("about:blank")
    browser.go_back()
    browser.wait_until("document.querySelector('.card .frames > div')?.hidden === false")
    assert get_card_states(browser) == get_expected_states(cheetah, 0)


@pytest.mark.parametrize("name", ["cheetah", "breakout", "seaquest"])
def test_keyboard_focus_keeps_name_value_and_image_in_view(browser, open_page, request, name):
    open_page(request.getfixturevalue(name).html)
    open_all_sections(browser)
    browser.evaluate("document.getElementById('reset').focus()")
    checked = []
    for key in ["Tab"] * 20 + ["Shift+Tab"] * 18:
        browser.press(key)
        checked += browser.evaluate("""[document.activeElement.closest(".viewer")].filter(Boolean).map(viewer => {
            const box = viewer.getBoundingClientRect(), toolbar = document.querySelector(".toolbar");
            return box.top >= toolbar.getBoundingClientRect().bottom - 1 && box.bottom <= innerHeight + 1;
        })""")
    assert len(checked) > 30 and all(checked)


@pytest.mark.parametrize("size", [LAPTOP, PHONE, PHONE_LANDSCAPE])
def test_heat_map_keeps_row_and_column_names_in_view(browser, open_page, cheetah, size):
    open_page(cheetah.html, size)
    visible = browser.evaluate(f"""{select_all(".heat-map .scroller")}.flatMap(scroller => {{
        scroller.scrollIntoView();
        scroller.scrollTo(9999, 9999);
        const rows = scroller.querySelector("table").rows, lastRow = rows[rows.length - 1];
        return [rows[0].lastElementChild, lastRow.firstElementChild, lastRow.lastElementChild].map(cell => {{
            const box = cell.getBoundingClientRect();
            return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === cell;
        }});
    }})""")
    assert visible == [True] * 3 * 5  # two tables of effects and three of sweeps


@pytest.mark.parametrize(("size", "image_width"), [(PHONE, 330), (LAPTOP, 250), (PROJECTOR, 380)])
def test_page_is_readable_on_every_screen(browser, open_page, breakout, size, image_width):
    open_page(breakout.html, size)
    assert browser.evaluate(
        f"{select_all('.answer strong')}.every(x => x.getBoundingClientRect().bottom < innerHeight)"
    )
    assert browser.get_box(".card img")["width"] > image_width
    open_all_sections(browser)
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    scales = browser.evaluate(f"{select_all('.chart img')}.map(x => x.width / x.naturalWidth)")
    assert min(scales) * images.FONT_SIZE > 10  # the height of a label, in pixels


def test_widest_page_does_not_scroll_sideways_on_a_phone(browser, open_page, seaquest):
    open_page(seaquest.html, PHONE)
    open_all_sections(browser)
    assert len(get_card_states(browser)) == 21
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("size", [LAPTOP, PHONE, PHONE_LANDSCAPE])
def test_enlarge_makes_images_larger_and_back_returns_to_the_report(browser, open_page, breakout, size):
    open_page(breakout.html, size)
    for kind in (".card", ".video", ".chart"):
        browser.evaluate(f"document.querySelector('{kind} .enlarge').scrollIntoView({{block: 'center'}})")
        box = browser.get_box(f"{kind} img")
        browser.click(f"{kind} .enlarge")
        assert browser.get_box("dialog img")["width"] > 1.05 * box["width"], kind
        browser.go_back()
        browser.wait_until(f"!document.querySelector('dialog {kind}')")
        assert browser.get_box(f"{kind} img") == pytest.approx(box, abs=2)
    assert get_card_states(browser) == get_expected_states(breakout)


def test_dialog_blocks_page_scrolling_and_leaves_no_history_entry(browser, open_page, cheetah):
    open_page(cheetah.html)
    browser.click(".card .enlarge")
    position = browser.evaluate("scrollY")
    browser.scroll_wheel(500)
    browser.press("End")
    browser.evaluate("new Promise(done => setTimeout(done, 300))")
    assert browser.evaluate("scrollY") == position
    browser.press("Escape")
    browser.wait_until("!history.state && document.activeElement.matches('.card .enlarge')")
    browser.scroll_wheel(500)
    browser.wait_until(f"scrollY > {position}")
    browser.go_back()
    assert browser.evaluate("location.href") == "about:blank"


def test_vertical_swipe_scrolls_and_horizontal_swipe_moves_the_slider(browser, open_page, cheetah):
    if not isinstance(browser, browsers.Chromium):
        pytest.skip("only Chromium can emulate touch scrolling")
    open_page(cheetah.html, PHONE)
    session = browser.page.context.new_cdp_session(browser.page)

    def swipe(fraction, dx, dy):
        browser.evaluate("document.querySelector('.card input').scrollIntoView({block: 'center'})")
        box, position = browser.get_box(".card input"), browser.evaluate("scrollY")
        x, y = box["x"] + fraction * box["width"], box["y"] + box["height"] / 2
        for k, kind in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
            points = [] if kind == "touchEnd" else [{"x": x + dx * k / 8, "y": y + dy * k / 8}]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        browser.evaluate("new Promise(done => setTimeout(done, 100))")
        return browser.evaluate("scrollY") - position

    assert swipe(0.5, 180, 0) == 0
    assert get_card_states(browser) == get_expected_states(cheetah, 8)
    assert swipe(0.1, 10, -200) > 100
    assert get_card_states(browser) == get_expected_states(cheetah, 8)


def test_video_plays_and_pauses(browser, open_page, breakout):
    open_page(breakout.html)
    browser.click(".video .play")
    browser.wait_until("document.querySelector('.video input').value > 0")
    browser.click(".video .play")
    index = browser.evaluate("document.querySelector('.video input').value")
    browser.evaluate("new Promise(done => setTimeout(done, 150))")
    assert browser.evaluate("document.querySelector('.video input').value") == index


def test_change_marks_replace_the_frames_on_request(browser, open_page, breakout):
    open_page(breakout.html)
    count_visible = """[".marked", ".card img", ".card"].map(
        selector => [...document.querySelectorAll(selector)].filter(x => x.checkVisibility()).length
    )"""
    marked_count, image_count, card_count = browser.evaluate(count_visible)
    assert marked_count == 0 and 0 < image_count == card_count < breakout.agent.n
    browser.click("#marks")
    assert browser.evaluate(count_visible) == [card_count] * 3
