"""The official clients of OpenAI and Anthropic, against `dsc serve` with the real SmolLM2."""

import json
import unittest
from typing import Any, Literal

import anthropic
import openai
import pydantic
from local_server import serving

KEY = "secret"
QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER: Any = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY: Any = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
GREEDY: Any = {"model": "any-name", "extra_body": {"temperature": 0}}

gpt: openai.OpenAI
claude: anthropic.Anthropic


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]
    is_in_europe: bool


def setUpModule() -> None:
    global gpt, claude
    url = unittest.enterModuleContext(serving("smollm2-135m", "--api-key", KEY, "--max-context", "1024"))
    gpt = unittest.enterModuleContext(openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0))
    claude = unittest.enterModuleContext(anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0))


class ChatCompletions(unittest.TestCase):
    def test_whole_and_streamed(self) -> None:
        whole = gpt.chat.completions.create(messages=QUESTION, logprobs=True, top_logprobs=2, **GREEDY)
        choice = whole.choices[0]
        self.assertIn("Paris", choice.message.content)
        self.assertEqual(choice.finish_reason, "stop")
        self.assertEqual("".join(score.token for score in choice.logprobs.content), choice.message.content)
        with gpt.chat.completions.stream(messages=QUESTION, stream_options={"include_usage": True}, **GREEDY) as stream:
            streamed = stream.get_final_completion()
        self.assertEqual(streamed.choices[0].message.content, choice.message.content)
        self.assertEqual(streamed.usage.total_tokens, whole.usage.total_tokens)

    def test_a_stop_string_and_a_message_to_continue(self) -> None:
        messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is", "prefix": True}]
        reply = gpt.chat.completions.create(messages=messages, stop=".", **GREEDY)
        self.assertEqual(reply.choices[0].message.content, " Paris")

    def test_a_schema(self) -> None:
        reply = gpt.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY)
        self.assertEqual(reply.choices[0].message.parsed.city, "Paris")

    def test_a_tool_call_and_its_result(self) -> None:
        tools: Any = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
        forced: Any = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        with gpt.chat.completions.stream(messages=WEATHER, **forced, **GREEDY) as stream:
            choice = stream.get_final_completion().choices[0]
        (call,) = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "weather"))
        self.assertEqual(json.loads(call.function.arguments), {"city": "Paris"})
        messages = [*WEATHER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
        reply = gpt.chat.completions.create(messages=messages, tools=tools, max_completion_tokens=5, **GREEDY)
        self.assertGreaterEqual(reply.usage.prompt_tokens_details.cached_tokens, 64)

    def test_errors(self) -> None:
        with self.assertRaises(openai.AuthenticationError):
            gpt.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.BadRequestError) as caught:
            gpt.chat.completions.create(messages=QUESTION * 200, **GREEDY)
        self.assertEqual(caught.exception.code, "context_length_exceeded")


class Completions(unittest.TestCase):
    def test_whole_and_streamed(self) -> None:
        request: Any = {"prompt": "1, 2, 3, 4,", "max_tokens": 6, **GREEDY}
        choice = gpt.completions.create(logprobs=1, **request).choices[0]
        self.assertEqual((choice.text, choice.logprobs.text_offset), (" 5, 6,", [0, 1, 2, 3, 4, 5]))
        chunks = gpt.completions.create(stream=True, echo=True, **request)
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), "1, 2, 3, 4, 5, 6,")

    def test_models(self) -> None:
        for client in gpt, claude:
            (model,) = client.models.list()
            self.assertEqual(model.model_validate(model.to_dict()).id, "smollm2-135m")


class Responses(unittest.TestCase):
    def test_whole_and_streamed(self) -> None:
        whole = gpt.responses.create(input=QUESTION, store=False, **GREEDY)
        self.assertIn("Paris", whole.model_validate(whole.to_dict()).output_text)
        with gpt.responses.stream(input=QUESTION[0]["content"], **GREEDY) as stream:
            self.assertEqual(stream.get_final_response().output_text, whole.output_text)

    def test_a_schema(self) -> None:
        self.assertEqual(gpt.responses.parse(input=QUESTION, text_format=Capital, **GREEDY).output_parsed.city, "Paris")

    def test_a_tool_call_and_its_result(self) -> None:
        tools: Any = [{"type": "function", "name": "weather", "parameters": CITY}]
        choice: Any = {"type": "function", "name": "weather"}
        with gpt.responses.stream(input=WEATHER, tools=tools, tool_choice=choice, **GREEDY) as stream:
            (call,) = stream.get_final_response().output
        self.assertEqual((call.name, json.loads(call.arguments)), ("weather", {"city": "Paris"}))
        items = [*WEATHER, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
        reply = gpt.responses.create(input=items, tools=tools, max_output_tokens=2, **GREEDY)
        self.assertEqual(reply.incomplete_details.reason, "max_output_tokens")


class Messages(unittest.TestCase):
    def test_whole_and_streamed(self) -> None:
        system: Any = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        request: Any = {"system": system, "messages": QUESTION, "max_tokens": 4000, "metadata": {"user_id": "u"}}
        whole = claude.messages.create(**request, **GREEDY)
        self.assertIn("Paris", whole.content[0].text)
        self.assertEqual(whole.stop_reason, "end_turn")
        with claude.messages.stream(thinking={"type": "adaptive"}, **request, **GREEDY) as stream:
            self.assertEqual("".join(stream.text_stream), whole.content[0].text)
            self.assertEqual(stream.get_final_message().usage.output_tokens, whole.usage.output_tokens)
        count = claude.messages.count_tokens(model="any-name", system=system, messages=QUESTION)
        self.assertEqual(count.input_tokens, whole.usage.input_tokens)

    def test_a_schema(self) -> None:
        reply = claude.messages.parse(messages=QUESTION, max_tokens=99, output_format=Capital, **GREEDY)
        self.assertEqual(reply.parsed_output.city, "Paris")

    def test_a_tool_call_and_its_result(self) -> None:
        request: Any = {"tools": [{"name": "weather", "input_schema": CITY}], "max_tokens": 60, **GREEDY}
        with claude.messages.stream(messages=WEATHER, tool_choice={"type": "tool", "name": "weather"}, **request) as s:
            message = s.get_final_message()
        (call,) = message.content
        self.assertEqual((message.stop_reason, call.name, call.input), ("tool_use", "weather", {"city": "Paris"}))
        result = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}]
        turns = [*WEATHER, {"role": "assistant", "content": message.content}, {"role": "user", "content": result}]
        self.assertGreaterEqual(claude.messages.create(messages=turns, **request).usage.cache_read_input_tokens, 64)

    def test_errors(self) -> None:
        with self.assertRaisesRegex(anthropic.AuthenticationError, "authentication_error"):
            claude.with_options(api_key="wrong").messages.create(messages=QUESTION, max_tokens=1, **GREEDY)
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long"):
            claude.messages.create(messages=QUESTION * 200, max_tokens=1, **GREEDY)
