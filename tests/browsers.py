"""One small interface to an installed Chromium (through Playwright) and Firefox (through Marionette).

A test is skipped if its browser is missing, unless REQUIRE_BROWSER is set, as it is in CI.
"""

import gc
import importlib
import os
import shutil
import socket

import pytest


def find_browser(executables, module):
    """Return the browser's path and the imported module that drives it."""
    path = next(filter(None, map(shutil.which, executables)), None)
    if os.environ.get("REQUIRE_BROWSER"):
        assert path, f"None of {executables} is on the PATH."
        return path, importlib.import_module(module)
    return path or pytest.skip(f"none of {executables} is on the PATH"), pytest.importorskip(module)


class Browser:
    def wait_until(self, condition):
        """Wait for a JavaScript expression to become true, and fail after 20 s."""
        assert self.evaluate(
            f"""(async () => {{
                for (let i = 0; i < 1000 && !({condition}); i++) await new Promise(done => setTimeout(done, 20));
                return Boolean({condition});
            }})()"""
        ), condition

    def get_box(self, selector):
        """Return the bounding box of the first visible match, in viewport coordinates."""
        matches = f"[...document.querySelectorAll('{selector}')]"
        return self.evaluate(f"{matches}.find(x => x.checkVisibility()).getBoundingClientRect().toJSON()")


class Chromium(Browser):
    def __init__(self):
        path, api = find_browser(("chromium", "chromium-browser", "google-chrome", "chrome"), "playwright.sync_api")
        self.driver = api.sync_playwright().start()
        self.browser = self.driver.chromium.launch(executable_path=path)
        self.page = self.browser.new_page(offline=True, reduced_motion="reduce", has_touch=True)
        self.open, self.evaluate, self.press = self.page.goto, self.page.evaluate, self.page.keyboard.press

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def click(self, selector):
        self.page.locator(selector).first.click()

    def scroll_wheel(self, distance):
        self.page.mouse.move(150, 300)
        self.page.mouse.wheel(0, distance)

    def go_back(self):
        self.page.go_back()

    def close(self):
        self.browser.close()
        self.driver.stop()


class Firefox(Browser):
    def __init__(self):
        path, api = find_browser(("firefox-esr", "firefox"), "marionette_driver")
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        options = {"prefs": {"ui.prefersReducedMotion": 1}, "gecko_log": os.devnull, "headless": True}
        self.driver, self.keys = api.marionette.Marionette(bin=path, port=port, **options), api.keys.Keys
        self.driver.start_session()
        self.open, self.go_back = self.driver.navigate, self.driver.go_back

    def evaluate(self, expression):
        return self.driver.execute_script(f"return {expression}", sandbox=None)

    def press(self, combination):
        keys = [getattr(self.keys, name.upper()) for name in combination.split("+")]
        actions = self.driver.actions.sequence("key", "keyboard")
        for key in keys:
            actions.key_down(key)
        for key in reversed(keys):
            actions.key_up(key)
        actions.perform()

    def resize(self, width, height):
        """Set the viewport's size. Firefox's window is never narrower than 500 pixels."""
        self.driver.set_window_rect(width=width, height=height + self.evaluate("outerHeight - innerHeight"))

    def click(self, selector):
        self.evaluate(f"document.querySelector('{selector}').scrollIntoView({{block: 'nearest'}})")
        self.driver.find_element("css selector", selector).click()

    def scroll_wheel(self, distance):
        self.driver.actions.sequence("wheel", "wheel").scroll(150, 300, 0, distance).perform()

    def close(self):
        self.driver.cleanup()
        vars(self).clear()
        gc.collect()  # Marionette removes its temporary profile in a finalizer, which fails at interpreter exit
