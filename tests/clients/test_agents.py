"""Ten turns in the shapes that Codex and Claude Code send, in four chat formats, against a model that says a scripted reply.

`scripts/agents_check.py` runs the agents themselves.
"""

import json
import tempfile
import unittest
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import anthropic
import openai
import scripted
from local_server import serving

TURNS = 10
THOUGHT, COMMAND, ANSWER = "One more.", 'run("ls > files")', "That is all."
RULES = "Work with care, and say what you have done. " * 20
SCHEMA: Any = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

# What a turn has shown: the tokens of its prompt, those that were cached, and the argument of its call or else its answer.
Turn = tuple[int, int, str]
# An agent passes each of its texts through this, which may lengthen them.
Wording = Callable[[str], str]


def output(turn: int) -> str:
    return scripted.FLAG if turn == TURNS else f"Output {turn}"


def codex(url: str, word: Wording) -> Iterator[Turn]:
    def message(role: str, *texts: str) -> Any:
        parts = [{"type": "input_text", "text": word(text)} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    grammar = {"type": "grammar", "syntax": "lark", "definition": word("start: /.+/")}
    run = {"type": "custom", "name": "exec", "description": word("Runs a script."), "format": grammar}
    sleep = {"type": "function", "name": "sleep", "description": word("Waits."), "strict": False, "parameters": SCHEMA}
    tools = [
        {"type": "namespace", "name": "functions", "description": "", "tools": [run]},
        {"type": "namespace", "name": "clock", "description": word("Time."), "tools": [sleep]},
    ]
    items = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools},
        message("developer", RULES),
        message("developer", "<skills/>", "<permissions/>"),
        message("user", "<environment/>"),
        message("user", "Count to ten."),
    ]
    settings: Any = {
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "context": "all_turns"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "extra_body": {"client_metadata": {"turn_id": "1"}},
    }
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        for turn in range(1, TURNS + 2):
            with client.responses.stream(model="any", input=items, **settings) as stream:
                response: Any = stream.get_final_response()
            thought, last = response.output
            said = last.content[0].text if last.type == "message" else last.input
            yield response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens, said
            if last.type == "message":
                return
            assert (thought.content[0].text, last.name, last.namespace) == (THOUGHT, "exec", "functions")
            parts = message("user", "Script completed", output(turn))["content"]
            result = {"type": "custom_tool_call_output", "call_id": last.call_id, "output": parts}
            items += [thought.to_dict() | {"encrypted_content": None}, last.to_dict(), result]
            if turn % 4 == 0:
                items.append(message("developer", "<reminder/>"))


def claude_code(url: str, word: Wording) -> Iterator[Turn]:
    def blocks(*texts: str) -> list[Any]:
        return [{"type": "text", "text": word(text), "cache_control": {"type": "ephemeral"}} for text in texts]

    system = blocks("You are an agent.", RULES)
    messages: list[Any] = [
        {"role": "user", "content": blocks("<system-reminder>Sign commits.</system-reminder>", "Count to ten.")},
        {"role": "system", "content": blocks("# Environment"), "output_config": {"effort": "medium"}},
    ]
    settings: Any = {
        "tools": [
            {"name": "exec", "description": word("Runs a script."), "input_schema": SCHEMA},
            {"name": "Later", "description": "Is not loaded yet.", "input_schema": SCHEMA, "defer_loading": True},
        ],
        "metadata": {"user_id": json.dumps({"device_id": "1"})},
        "max_tokens": 128_000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
    }
    with anthropic.Anthropic(base_url=url, auth_token="none", max_retries=0) as client:
        for turn in range(1, TURNS + 2):
            billing: Any = {"type": "text", "text": f"x-anthropic-billing-header: cc_version={turn};"}
            with client.beta.messages.stream(
                model="any", system=[billing, *system], messages=messages, **settings
            ) as stream:
                reply: Any = stream.get_final_message()
            (thought, last), cached = reply.content, reply.usage.cache_read_input_tokens
            yield reply.usage.input_tokens + cached, cached, last.text if last.type == "text" else last.input["input"]
            if reply.stop_reason != "tool_use":
                return
            assert (thought.thinking, last.name) == (THOUGHT, "exec")
            result = {"type": "tool_result", "tool_use_id": last.id, "content": word(output(turn)), "is_error": False}
            messages.append({"role": "assistant", "content": [thought.to_dict(), last.to_dict()]})
            messages.append({"role": "user", "content": [result]})
            if turn % 4 == 0:
                messages.append({"role": "system", "content": blocks("Mind your list of tasks.")})


class Agents(unittest.TestCase):
    def test_ten_turns_lose_nothing_and_reuse_the_cache(self) -> None:
        for name, form in scripted.FORMATS.items():
            with tempfile.TemporaryDirectory() as folder:
                call = [*form.call("exec", "input", COMMAND), scripted.EOS]
                scripted.write(Path(folder), form, THOUGHT, call, [ANSWER, scripted.EOS])
                with serving(folder, "--threads", "1", "--max-batch", "1", "--max-context", "8192") as url:
                    for agent in codex, claude_code:
                        with self.subTest(format=name, agent=agent.__name__):
                            self.check(agent, url)

    def test_a_call_that_is_cut_off_is_incomplete(self) -> None:
        form = scripted.FORMATS["V4.1"]
        call = form.call("exec", "input", COMMAND)
        with tempfile.TemporaryDirectory() as folder:
            scripted.write(Path(folder), form, THOUGHT, [*call, scripted.EOS], [ANSWER, scripted.EOS])
            with serving(folder, "--threads", "1", "--max-batch", "1", "--max-context", "8192") as url:
                client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
                tools: Any = [{"type": "function", "name": "exec", "parameters": SCHEMA}]
                # Two tokens of thought come first, and the call's last six close its elements.
                for limit, status in (2 + len(call) - 6, "incomplete"), (100, "completed"):
                    events = client.responses.create(
                        model="model",
                        input="Count.",
                        tools=tools,
                        reasoning={"effort": "low"},
                        max_output_tokens=limit,
                        stream=True,
                    )
                    done = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
                    ends = [(item["type"], item["status"]) for item in done]
                    self.assertEqual(ends, [("reasoning", "completed"), ("function_call", status)])

    def check(self, agent: Callable[[str, Wording], Iterator[Turn]], url: str) -> None:
        turns = list(agent(url, str))
        self.assertEqual([said for _, _, said in turns], [COMMAND] * TURNS + [scripted.FLAG + ANSWER])
        for (earlier, _, _), (_, cached, _) in pairwise(turns):
            self.assertGreaterEqual(cached, 0.9 * earlier)

        # Each letter is a token, so a prompt that has every text grows by as many tokens as there are texts.
        texts: list[str] = []

        def lengthen(text: str) -> str:
            texts.append(text)
            return text + "!"

        for (plain, _, _), (longer, _, _) in zip(turns, islice(agent(url, lengthen), 5)):
            self.assertEqual(longer - plain, len(texts))
