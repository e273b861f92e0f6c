"""Images from the official clients and from the chat page, against the miniature checkpoint that sees."""

import base64
import json
import shutil
import subprocess
import unittest
from pathlib import Path

import anthropic
import openai
from local_server import DSC, serving
from playwright.sync_api import expect, sync_playwright

DATA = Path(__file__).parent.parent / "data"
MODEL = [str(DATA / "v41-vision"), "--max-context", "1024"]
# These two have the same size.
PAIR = [DATA / "images/baseline.jpg", DATA / "images/turned-3.png"]
# The image follows a page of text, so the cache has something to offer.
PROMPT = "1,2,3,4,5," * 15
GREEDY = {"model": "any", "max_tokens": 12, "extra_body": {"temperature": 0, "thinking": {"type": "disabled"}}}

HAND_OVER = """(target, [kind, text]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], "a.png", { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def setUpModule():
    global url
    url = unittest.enterModuleContext(serving(*MODEL))


def encoded(file):
    return base64.b64encode(file.read_bytes()).decode()


def reply_of_command(file):
    flags = ["--no-thinking", "--temperature", "0", "--max-tokens", "12", "--json"]
    command = [DSC, "run", *MODEL, *flags, "--prompt", PROMPT, "--image", file]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["content"]


class Images(unittest.TestCase):
    def test_each_client_gets_the_reply_of_the_command_with_the_cache_warm(self):
        gpt = self.enterContext(openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0))
        claude = self.enterContext(anthropic.Anthropic(base_url=url, api_key="none", max_retries=0))
        expected = [reply_of_command(file) for file in PAIR]
        self.assertNotEqual(*expected)
        for file, reply in zip(PAIR, expected, strict=True):
            text = {"type": "text", "text": PROMPT}
            part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(file)}"}}
            found = gpt.chat.completions.create(messages=[{"role": "user", "content": [text, part]}], **GREEDY)
            self.assertEqual(found.choices[0].message.content, reply)
            block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(file)}}
            message = claude.messages.create(messages=[{"role": "user", "content": [text, block]}], **GREEDY)
            self.assertEqual(message.content[0].text, reply)
        self.assertGreaterEqual(found.usage.prompt_tokens_details.cached_tokens, 128)

    def test_the_page_sends_what_is_pasted_or_dropped_and_keeps_it(self):
        browser = self.enterContext(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
        self.addCleanup(browser.close)
        expect.set_options(timeout=60_000)
        page = browser.new_page()
        page.goto(url)
        box = page.get_by_label("Message")
        for kind, file in zip(["paste", "drop"], PAIR, strict=True):
            box.evaluate(HAND_OVER, [kind, encoded(file)])
        expect(page.get_by_label("Remove this image")).to_have_count(2)
        box.fill("Compare")
        with page.expect_request("**/chat/completions") as request:
            box.press("Enter")
        text, *images = request.value.post_data_json["messages"][0]["content"]
        self.assertEqual(text["text"], "Compare")
        self.assertEqual([image["image_url"]["url"].split(",")[1] for image in images], list(map(encoded, PAIR)))
        expect(page.get_by_role("button", name="Regenerate")).to_be_visible()

        page.reload()
        page.get_by_role("button", name="Compare").first.click()
        expect(page.locator("article.user img").last).to_have_js_property("naturalWidth", 24)
