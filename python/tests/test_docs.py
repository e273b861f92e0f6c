"""The code in docs/python.md runs, on miniature checkpoints that stand in for the models that it names."""

import contextlib
import io
import os
import re
import shutil
import unittest
from unittest import mock

import dsc
import scripted
from support import ANSWER, ROOT, THOUGHT, VISION, folder, tool_model

PAGE = (ROOT / "docs/python.md").read_text()


class Docs(unittest.TestCase):
    def test_the_code_runs(self):
        talker = folder()
        replies = [ANSWER, scripted.EOS], ["Yes.", scripted.EOS]
        scripted.write(talker, scripted.FORMATS["V4.1"], THOUGHT, *replies)
        stand_ins = {"smollm2-135m": talker, "deepseek-v4-flash": tool_model(), "deepseek-v4.1-flash": VISION}
        printed = io.StringIO()
        real = dsc.Engine

        def load(model, **settings):
            return real(stand_ins[model], **{"target": "cpu", "threads": 1, "max_context": 2048} | settings)

        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder())
        shutil.copy(VISION / "plain.png", "photo.png")
        names = {}
        with mock.patch("dsc.Engine", load), contextlib.redirect_stdout(printed):
            for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
                exec(block, names)  # noqa: S102
        self.assertIn(ANSWER, printed.getvalue())
        self.assertEqual(names["arguments"], {"city": "Paris"})

    def test_every_option_is_listed(self):
        self.assertEqual([name for name in dsc.ChatOptions.__annotations__ if f"`{name}`" not in PAGE], [])
