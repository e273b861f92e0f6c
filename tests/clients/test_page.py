"""The chat page in Chromium, against a model that says a scripted reply."""

import json
import shutil
import tempfile
import unittest
from pathlib import Path

import scripted
from local_server import serving
from playwright.sync_api import expect, sync_playwright

KEY = "secret"
MARKUP = '<img src=x onerror="window.hacked = 1"><script>window.hacked = 1</script>'
THOUGHT = "Let me *see*."
REPLY = [
    "# Title\n\nSome **bold** text and `code`.\n\n",
    "```python\nprint('<b>')\n```\n\n",
    "| a | b |\n|---|--:|\n| 1 | 2 |\n\n",
    f"{MARKUP}\n\n",
    "[bad](javascript:alert(1)) [good](https://example.com/a) ![picture](https://example.com/b.png)",
    scripted.EOS,
]
ENDLESS = [" and on", " and so on", " and on"]

# The machine may be busy, and only a test that is about to fail waits this long.
PATIENCE_MS = 60_000


def setUpModule():
    global url, browser
    folder = Path(unittest.enterModuleContext(tempfile.TemporaryDirectory())) / "scripted"
    scripted.write(folder, scripted.FORMATS["R1 distill"], THOUGHT, REPLY, ENDLESS)
    url = unittest.enterModuleContext(serving(str(folder), "--api-key", KEY, "--threads", "1", "--max-batch", "2"))
    browser = unittest.enterModuleContext(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
    unittest.addModuleCleanup(browser.close)
    expect.set_options(timeout=PATIENCE_MS)


class ChatPage(unittest.TestCase):
    def open(self, **options):
        context = browser.new_context(**options)
        self.addCleanup(context.close)
        context.set_default_timeout(PATIENCE_MS)
        self.page = page = context.new_page()
        self.requests, problems = [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: problems.append(error))
        self.addCleanup(lambda: self.assertEqual(problems, []))
        self.input, self.answers = page.get_by_label("Message"), page.locator("article.assistant")
        page.goto(url)
        return page

    def enter_key(self, key=KEY):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.input.fill(text)
        self.input.press("Enter")

    def answer_once(self, status, body):
        self.page.route("**/chat/completions", lambda route: route.fulfill(status=status, body=body), times=1)

    def sent(self):
        return [request.post_data_json for request in self.requests if request.url.endswith("/chat/completions")]

    def test_a_reply_is_markdown_and_no_text_becomes_markup(self):
        page = self.open()
        self.enter_key("wrong")
        expect(page.get_by_text("has refused that key")).to_be_visible()
        self.enter_key()
        expect(page.get_by_role("heading", name="scripted")).to_be_visible()
        # The keyboard alone is enough.
        expect(self.input).to_be_focused()
        page.keyboard.insert_text(MARKUP)
        page.keyboard.press("Enter")
        for _ in "sent", "reloaded":
            expect(self.answers.get_by_role("link")).to_have_text(["good", "picture"])
            expect(self.answers.locator("h1, strong, pre, td")).to_have_text(
                ["Title", "bold", "print('<b>')", "1", "2"]
            )
            expect(self.answers.locator("pre .string")).to_have_text("'<b>'")
            expect(self.answers).to_contain_text(MARKUP)
            expect(self.answers.locator("footer")).to_contain_text("7 tokens")
            expect(page.locator("article.user, #chats .title")).to_have_text([MARKUP, MARKUP])
            expect(self.answers.get_by_text("Let me")).to_be_hidden()
            self.answers.locator("summary").press("Enter")
            expect(self.answers.locator("details em")).to_have_text("see")
            self.assertEqual((page.locator("body img, body script").count(), page.evaluate("window.hacked")), (0, None))
            page.reload()
        self.assertTrue(all(request.url.startswith(url) for request in self.requests))

    def test_stop_regenerate_settings_and_a_new_chat(self):
        page = self.open()
        self.enter_key()
        self.send(scripted.FLAG)
        expect(self.answers).to_contain_text("and on and so on and on")
        expect(self.answers.locator("footer")).to_contain_text("tokens/s")
        page.keyboard.press("Escape")
        expect(self.answers.locator("footer")).to_contain_text("stopped")

        self.button("Settings").click()
        for label, value in ("System prompt", "Be brief."), ("Temperature", "0.5"), ("Most tokens", "5"):
            page.get_by_label(label).fill(value)
        self.button("Save").click()
        page.reload()
        self.button("Regenerate").click()
        expect(self.answers.locator("footer")).to_contain_text("cut off")
        first, again = self.sent()
        self.assertEqual(again["messages"], [{"role": "system", "content": "Be brief."}, *first["messages"]])
        self.assertEqual((again["temperature"], again["max_tokens"], "top_p" in again), (0.5, 5, False))

        self.button("New chat").click()
        self.send("Another")
        expect(self.answers).to_contain_text("Title")
        expect(page.locator("#chats .title")).to_have_text(["Another", scripted.FLAG])
        page.once("dialog", lambda dialog: dialog.accept())
        self.button("Delete Another").click()
        self.button(scripted.FLAG).click()
        expect(page.locator("#chats .title, article.user")).to_have_text([scripted.FLAG] * 2)

    def test_a_failure_is_shown_and_keeps_what_was_typed(self):
        page = self.open()
        self.enter_key()
        start = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
        for status, body, shown in [
            (200, f"{start}data: {json.dumps({'error': {'message': MARKUP}})}\n\n", MARKUP),
            (200, start, "broken off"),
            (429, json.dumps({"error": {"message": "the queue is full"}}), "the queue is full"),
        ]:
            self.answer_once(status, body)
            self.send("A long question")
            expect(page.get_by_role("alert")).to_contain_text(shown)
            expect(self.input).to_have_value("A long question")
            expect(page.locator("article, #chats li")).to_have_count(0)
        page.reload()
        expect(self.input).to_have_value("A long question")

    def test_a_phone(self):
        page = self.open(viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True)
        self.enter_key()
        self.input.fill("x" * 200)
        self.button("Send").tap()
        expect(self.answers.get_by_role("link", name="good")).to_be_in_viewport()
        for name in "Send", "Regenerate", "Settings", "Chats":
            expect(self.button(name)).to_be_in_viewport(ratio=1)
        self.assertEqual(page.evaluate("[document.documentElement, scroller].map(it => it.scrollWidth)"), [360, 360])
        self.button("Chats").tap()
        page.locator("#chats .title").tap()
        expect(self.answers).to_be_visible()
