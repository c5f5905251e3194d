"""A real, headless Chromium, and the service map's page in it."""

import os
import shutil
import threading
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.chrome.service import Service

from control.dpctl.plugin.agents import Agents
from control.dpctl.ui.answers import Answers
from control.dpctl.ui.server import UiServer
from control.lab.traffic import eventually
from tests.harness.checkout import CHECKOUT
from tests.harness.prerequisites import require

SCREENSHOTS = CHECKOUT / ".tools/screenshots"

_FLAGS = (
    *(
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
        "--window-size=1440,960",
    ),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
)
_MAP = "document.getElementById('map')._cyreg.cy"  # where Cytoscape keeps itself


@contextmanager
def chromium():
    require(shutil.which("chromium") and shutil.which("chromedriver"), "chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, Service(shutil.which("chromedriver"))) as driver:
        yield Page(driver)


@contextmanager
def serving(agents):
    """The page's server, in front of agents by node."""
    with UiServer(0, Answers(lambda: Agents(lambda: agents)).routes()) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Page:
    """What a user can see and do on the page."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.get("about:blank")
        self.complaints()
        self.driver.get(url)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def text(self, selector):
        script = "const found = document.querySelector(arguments[0]);"
        return self.driver.execute_script(
            f"{script} return found?.checkVisibility() ? found.innerText : ''", selector
        )

    def wait_for(self, selector, words):
        def check():
            text = self.text(selector)
            assert words in text, self.text("body")[:2000]
            return text

        return eventually(check, 30)

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def focused(self):
        return self.driver.execute_script(
            "return document.activeElement.innerText || document.activeElement.name"
        )

    def on_map(self, expression):
        """Evaluate JavaScript in which `cy` is the drawn graph."""
        return self.driver.execute_script(f"const cy = {_MAP}; return {expression}")

    def click_on_map(self, element_id):
        """Click with the mouse on a vertex, or on the middle of a link."""
        found = f"cy.getElementById({element_id!r})"
        point = self.on_map(f"{found}.isEdge() ? {found}.renderedMidpoint() : {found}.renderedPosition()")
        canvas = self.find("#map")
        offsets = (
            round(point[axis] - canvas.size[side] / 2) for axis, side in (("x", "width"), ("y", "height"))
        )
        ActionChains(self.driver).move_to_element_with_offset(canvas, *offsets).click().perform()

    def legibility(self):
        """The smallest name's size on the screen, in pixels, and how many vertices overlap or are off it."""
        return self.on_map("""(() => {
            const vertices = cy.$('.vertex'), boxes = vertices.map((each) => each.boundingBox());
            const meet = (a, b) => a.x1 < b.x2 - 3 && b.x1 < a.x2 - 3 && a.y1 < b.y2 - 3 && b.y1 < a.y2 - 3;
            const overlaps = boxes.flatMap((box, i) => boxes.slice(0, i).filter((other) => meet(box, other)));
            const sizes = vertices.map((each) => each.numericStyle('font-size'));
            const { x1, x2, y1, y2 } = cy.extent();
            const off = boxes.filter((box) => box.x1 < x1 || box.x2 > x2 || box.y1 < y1 || box.y2 > y2);
            return [Math.min(...sizes) * cy.zoom(), overlaps.length + off.length];
        })()""")

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def complaints(self):
        """What the console has shown since the last call: errors, and breaches of the security policy."""
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def keep_screenshot(self, name):
        """Save a picture for a person to look at."""
        SCREENSHOTS.mkdir(parents=True, exist_ok=True)
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        self.driver.save_screenshot(SCREENSHOTS / f"{name}.png")
