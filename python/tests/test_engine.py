"""Replies and scores match independent outputs, and those of the command line."""

import base64
import json
import math
import pickle
import struct
import unittest

import dsc
import scripted
from support import ANSWER, LLAMA, THOUGHT, TOOLS, VISION, case, engine, folder, run_json, tool_model

QUESTIONS = ["Hello", "What is 12 + 345?", "你好", "Tell me a story about the sea."]


class SameAsTheCommandLine(unittest.TestCase):
    def check(self, reply, printed):
        for key in "prompt_ids", "token_ids", "text", "reasoning", "content", "tool_calls", "finish_reason", "seed":
            self.assertEqual(getattr(reply, key), printed[key], key)
        self.assertTrue(reply.token_ids)

    def test_greedy_and_sampled_chat(self):
        sampled = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 7}
        for options in {"temperature": 0}, sampled, {"system": "Be brief.", "stop": "e"}:
            with self.subTest(options):
                flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
                printed = run_json(LLAMA, "--prompt", "Hello", "--max-tokens", 24, *flags)
                self.check(engine(LLAMA).chat("Hello", max_tokens=24, **options), printed)

    def test_raw_text_with_quantised_weights(self):
        printed = run_json(LLAMA, "--raw", "--prompt", "Paris is", "--max-tokens", 24, "--weights", "q8")
        self.check(engine(LLAMA, weights="q8").generate("Paris is", max_tokens=24), printed)

    def test_reasoning_and_tool_calls(self):
        messages, file = [{"role": "user", "content": "How is the weather?"}], folder() / "messages.json"
        file.write_text(json.dumps({"messages": messages, "tools": TOOLS}))
        printed = run_json(tool_model(), "--messages", file, "--reasoning-effort", 80)
        self.check(engine(tool_model()).chat(messages, tools=TOOLS, reasoning_effort=80), printed)

    def test_a_stop_string_does_not_count_in_reasoning(self):
        printed = run_json(tool_model(), "--prompt", scripted.FLAG, "--stop", "me")
        self.check(engine(tool_model()).chat(scripted.FLAG, stop="me"), printed)
        self.assertEqual((printed["reasoning"], printed["content"]), (THOUGHT, scripted.FLAG + ANSWER))

    def test_an_image_in_every_form(self):
        image = VISION / "plain.png"
        printed = run_json(VISION, "--prompt", "What is this?", "--image", image, "--no-thinking", "--max-tokens", 8)
        options = {"thinking": False, "max_tokens": 8}
        for source in image, str(image), image.read_bytes():
            self.check(engine(VISION).chat("What is this?", images=[source], **options), printed)
        for url in image, image.read_bytes(), "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode():
            parts = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": url}}]
            self.check(engine(VISION).chat([{"role": "user", "content": parts}], **options), printed)


class Replies(unittest.TestCase):
    def test_token_ids_continue_as_the_reference_does(self):
        prompt, expected = case(LLAMA)["prompt_ids"], case(LLAMA)["greedy_ids"]
        reply = engine(LLAMA, exact=True).generate(prompt, max_tokens=len(expected), temperature=0, ignore_eos=True)
        self.assertEqual((reply.prompt_ids, reply.token_ids, reply.finish_reason), (prompt, expected, "length"))
        self.assertEqual(pickle.loads(pickle.dumps(reply)), reply)

    def test_a_list_gives_the_reply_that_each_prompt_gets_alone(self):
        llama, options = engine(LLAMA), {"max_tokens": 12, "temperature": 1, "seed": 3}
        conversations = [*QUESTIONS * 3, case(LLAMA)["chat"]["messages"]]
        self.assertEqual(llama.chat(conversations, **options), [llama.chat(it, **options) for it in conversations])
        prompts = ["Paris is", [5, 6, 7]]
        self.assertEqual(llama.generate(prompts, **options), [llama.generate(it, **options) for it in prompts])
        self.assertEqual(llama.chat(["Hello"], **options), [llama.chat("Hello", **options)])

    def test_a_stream_adds_up_to_the_reply(self):
        llama, options = engine(LLAMA), {"max_tokens": 12}
        self.assertEqual("".join(llama.stream("Hello", **options)), llama.chat("Hello", **options).content)
        self.assertEqual("".join(llama.stream("Hi", raw=True, **options)), llama.generate("Hi", **options).content)
        self.assertEqual("".join(llama.stream([5, 6], **options)), llama.generate([5, 6], **options).content)
        stream = llama.stream(QUESTIONS, **options)
        pieces, replies = list(stream), llama.chat(QUESTIONS, **options)
        self.assertEqual(stream.replies, replies)
        for index, reply in enumerate(replies):
            tokens = [token for piece in pieces if piece.prompt_index == index for token in piece.token_ids]
            self.assertEqual(tokens, reply.token_ids)
        # The prompts run together, so none ends before all have begun.
        self.assertEqual({piece.prompt_index for piece in pieces[:12]}, set(range(len(QUESTIONS))))

    def test_a_tool_is_called_and_its_result_is_answered(self):
        model, messages = engine(tool_model()), [{"role": "user", "content": "How is the weather?"}]
        stream = model.stream(messages, tools=TOOLS, thinking=True)
        self.assertEqual("".join(piece.reasoning for piece in stream), THOUGHT)
        [call] = stream.reply.tool_calls
        self.assertEqual(call["function"]["name"], "weather")
        self.assertEqual(json.loads(call["function"]["arguments"]), {"city": "Paris"})
        messages += [stream.reply.message, {"role": "tool", "content": scripted.FLAG}]
        reply = model.chat(messages, tools=TOOLS, thinking=True)
        self.assertEqual((reply.content, reply.tool_calls), (scripted.FLAG + ANSWER, []))
        self.assertIn("Paris", model.decode(reply.prompt_ids))
        self.assertGreater(reply.cached_tokens, 0)
        self.assertEqual(model.chat(messages[:1], tools=TOOLS, thinking=True, tool_choice="none").tool_calls, [])

    def test_a_schema_holds_random_weights_to_json(self):
        schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
        schema["additionalProperties"] = False
        for method in engine(LLAMA).chat, engine(LLAMA).generate:
            self.assertIn(json.loads(method("Count.", schema=schema).content), [{"n": 1}, {"n": 2}])

    def test_penalties_and_biases_reach_the_sampler(self):
        def ask(**options):
            return engine(LLAMA).generate([5], max_tokens=3, logit_bias={9: 100}, **options).token_ids

        self.assertEqual(ask(), [9, 9, 9])
        self.assertEqual(ask(presence_penalty=200).count(9), 1)
        self.assertEqual(ask(frequency_penalty=70).count(9), 2)

    def test_scores_follow_from_the_logits_of_the_reference(self):
        prompt, data = case(LLAMA)["prompt_ids"], (LLAMA / "expected.safetensors").read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        logits = json.loads(data[8:start])["logits"]
        rows = struct.iter_unpack(f"<{logits['shape'][1]}f", data[start:][slice(*logits["data_offsets"])])
        expected = [row[token] - math.log(sum(map(math.exp, row))) for row, token in zip(rows, prompt[1:])]
        for all_logits in False, True:
            whole, part = engine(LLAMA, exact=True, all_logits=all_logits).score([prompt, prompt[:5]], logprobs=2)
            self.assertEqual((whole.token_ids, part.logprobs), (prompt, whole.logprobs[:4]))
            # A log-probability is the difference of two numbers, each of which is within the case's tolerance.
            for found, wanted in zip(whole.logprobs, expected, strict=True):
                self.assertAlmostEqual(found, wanted, delta=2 * case(LLAMA)["tolerance"])
            self.assertEqual({len(top) for top in whole.top_logprobs}, {2})

    def test_a_reply_has_the_log_probabilities_that_scoring_gives_it(self):
        llama = engine(LLAMA)
        reply = llama.generate("Paris is", max_tokens=6, logprobs=3)
        self.assertEqual(reply.logprobs, llama.score(reply.prompt_ids + reply.token_ids).logprobs[-6:])
        self.assertEqual([next(iter(top)) for top in reply.top_logprobs], reply.token_ids)
        self.assertEqual(llama.score("Paris is").token_ids, reply.prompt_ids)

    def test_text_and_tokens_turn_into_each_other(self):
        self.assertEqual(engine(LLAMA).decode(engine(LLAMA).encode("Hello, 你好")), "Hello, 你好")

    def test_switches_and_assignments_reach_the_model(self):
        self.assertEqual(engine(LLAMA).max_context, 2048)
        with self.assertRaisesRegex(dsc.InputError, "no vision tower"):
            engine(VISION, vision=False).chat("Look", images=[VISION / "plain.png"])
        keys = {"num_hidden_layers": 1, "max_position_embeddings": 128}
        small = dsc.Engine(LLAMA, random_weights=True, set=keys, target="cpu", threads=1, invariant=False)
        self.assertEqual(small.max_context, 128)
