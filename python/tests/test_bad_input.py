"""A bad argument raises an ordinary exception that names it, and leaves the engine as it was."""

import pickle
import re
import shutil
import unittest
from pathlib import Path

import dsc
from support import BINARY, LLAMA, SMALL, TOOLS, VISION, engine, folder, run, tool_model

HELLO = {"role": "user", "content": "Hello"}


class BadInput(unittest.TestCase):
    def refuses(self, kind, words, function, *arguments, **keywords):
        with self.subTest(words), self.assertRaisesRegex(kind, re.escape(words)):
            function(*arguments, **keywords)

    def test_an_unknown_keyword_is_named(self):
        llama = engine(LLAMA)
        self.refuses(TypeError, "'max_contxt'; did you mean 'max_context'?", dsc.Engine, LLAMA, max_contxt=1)
        for method in llama.chat, llama.generate, llama.stream, llama.score:
            self.refuses(TypeError, "'temprature'", method, "Hello", temprature=None)
        self.refuses(TypeError, "'tools'", llama.generate, "Hello", tools=TOOLS)
        self.refuses(TypeError, "'system'", llama.stream, "Hello", raw=True, system="Be brief.")

    def test_every_keyword_refuses_a_wrong_type(self):
        for name in dsc.Settings.__annotations__:
            self.refuses(TypeError, f"`{name}` must be", dsc.Engine, LLAMA, **{name: object()})
        for name in dsc.ChatOptions.__annotations__:
            self.refuses(TypeError, f"`{name}` must be", engine(LLAMA).chat, "Hello", **{name: object()})
        near_misses = {"max_tokens": 1.5, "seed": True, "temperature": "0", "ignore_eos": 1, "stop": [1], "images": "a"}
        for name, value in near_misses.items():
            self.refuses(TypeError, f"`{name}` must be", engine(LLAMA).chat, "Hello", **{name: value})

    def test_a_prompt_of_a_wrong_type_is_named(self):
        llama = engine(LLAMA)
        self.refuses(TypeError, "`model`", dsc.Engine, 3)
        for wrong in None, 3, b"Hello", HELLO, [HELLO, "Hello"], [1.5]:
            self.refuses(TypeError, "`messages`", llama.chat, wrong)
            for method in llama.generate, llama.stream, llama.score:
                self.refuses(TypeError, "`prompt`", method, wrong)
        self.refuses(TypeError, "`messages`", llama.chat, [{"role": "user", "content": {1, 2}}])
        self.refuses(TypeError, "`text`", llama.encode, 3)
        self.refuses(TypeError, "`token_ids`", llama.decode, "3")

    def test_the_settings_are_the_flags_of_the_command_line(self):
        listed = re.findall(r"^ +--([\w-]+)", run(BINARY, "batch", "-h").stdout, re.MULTILINE)
        flags = {flag.replace("-", "_") for flag in listed}
        others = {"input", "output", "no_invariant", "no_vision"}
        self.assertEqual(set(dsc.Settings.__annotations__), flags - others | {"all_logits"})

    def test_a_setting_with_a_bad_value_is_named(self):
        values = {"max_context": 0, "max_batch": -1, "threads": 10**6, "weights": "q5", "target": "tpu", "isa": "mmx"}
        for name, value in (values | {"cache_tokens": 2**70, "expert_cache": "lots", "checkpoint": ""}).items():
            self.refuses(ValueError, f"`{name}` cannot be", dsc.Engine, LLAMA, **{name: value})
        self.refuses(ValueError, "exact", dsc.Engine, LLAMA, exact=True, cache="auto")

    def test_an_option_with_a_bad_value_is_named(self):
        cycle, deep = {}, {}
        cycle["items"] = cycle
        for _ in range(100_000):
            deep = {"items": deep}
        for name, values in {
            "max_tokens": [-1, 2**64],
            "seed": [-1, 2**64],
            "top_k": [-1],
            "temperature": [-1, float("nan"), 10**400],
            "top_p": [2],
            "min_p": [-1],
            "logit_bias": [{-1: 1}],
            "stop": ["", "\ud800"],
            "schema": [cycle, deep, {"minimum": float("inf")}, {"type": "nothing"}],
            "reasoning_effort": [0, "most"],
            "tool_choice": ["required", "weather"],
            "images": [[b"no image"]],
        }.items():
            for value in values:
                self.refuses(ValueError, name, engine(LLAMA).chat, "Hello", **{name: value})
        self.refuses(ValueError, "thinking", engine(tool_model()).chat, "Hi", thinking=False, reasoning_effort="low")
        self.refuses(ValueError, "limit is 20", engine(LLAMA).score, "Hello", logprobs=21)
        self.assertEqual(len(engine(LLAMA).chat("Hello", max_tokens=2).token_ids), 2)

    def test_a_prompt_with_a_bad_value_is_refused_before_anything_runs(self):
        llama = engine(LLAMA)
        for method in llama.generate, llama.score, llama.stream:
            self.refuses(ValueError, "the prompt is empty", method, [])
            self.refuses(ValueError, "token id 999", method, [999])
            self.refuses(ValueError, "`prompt`", method, [-1])
            self.refuses(ValueError, "the context holds 2048", method, [5] * 2049)
            self.refuses(ValueError, "prompt 1 of the batch: ", method, [[5], [999]])
        self.refuses(ValueError, "messages is []", llama.chat, [])
        for content in [b"Hi", [{"type": "text", "text": Path(__file__)}]]:
            self.refuses(TypeError, "`messages`", llama.chat, [{"role": "user", "content": content}])
        self.refuses(ValueError, "the prompt is empty", llama.chat, "")
        self.refuses(ValueError, 'messages[1].role is "robot"', llama.chat, [HELLO, HELLO | {"role": "robot"}])
        self.refuses(ValueError, "`messages`", llama.chat, "\ud800")
        self.refuses(ValueError, "`prompt`", llama.generate, "\ud800")
        self.refuses(ValueError, "missing.png", engine(VISION).chat, "Look", images=[folder() / "missing.png"])

    def test_a_string_in_a_message_never_opens_a_file(self):
        part = {"type": "image_url", "image_url": {"url": str(VISION / "plain.png")}}
        self.refuses(ValueError, "no path is opened", engine(VISION).chat, [{"role": "user", "content": [part]}])

    def test_a_failure_has_the_message_of_the_command_line(self):
        damaged = shutil.copytree(LLAMA, folder() / "model")
        (damaged / "model.safetensors").write_bytes((LLAMA / "model.safetensors").read_bytes()[:-9])
        for model in "./no-such-model", damaged:
            with self.assertRaises(dsc.Error) as raised:
                dsc.Engine(model, **SMALL)
            printed = run(BINARY, "run", model, "--prompt", "Hello", "--target", "cpu").stderr
            self.assertEqual(f"error: {raised.exception}\n", printed)
            self.assertEqual(str(pickle.loads(pickle.dumps(raised.exception))), str(raised.exception))

    def test_a_template_that_would_abort_the_process_only_raises(self):
        model = shutil.copytree(LLAMA, folder() / "model")
        (model / "chat_template.jinja").write_text("{{ 'a\nb' | indent(10**12) }}")
        with self.assertRaisesRegex(dsc.Error, "memory"):
            dsc.Engine(model, **SMALL).chat("Hello")

    def test_limits_that_no_machine_has_room_for_only_raise(self):
        for settings in {"max_context": 2**40}, {"max_batch": 2**31}, {"cache_tokens": 2**60}, {"tp": 2}:
            with self.subTest(settings), self.assertRaises(dsc.Error) as raised:
                dsc.Engine(LLAMA, **SMALL | settings)
            self.assertNotIn("internal error", str(raised.exception))
