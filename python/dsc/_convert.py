"""Checks the arguments of `Engine` and its methods, and puts them in the forms that the native module takes."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ._errors import InputError
from ._keywords import Json, Settings, check_keywords, check_type, has_type

Conversation = str | Sequence[Json]
Prompt = str | Sequence[int]


def settings(given: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The keywords of `Engine`, each with its value as a flag would have it."""
    checked = check_keywords("Engine", given, Settings)
    assignments = [("set", f"{key}={as_word(value)}") for key, value in checked.pop("set", {}).items()]
    return assignments + [(name, as_word(value)) for name, value in checked.items()]


def as_word(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def options(function: str, given: Mapping[str, Any], declared: type) -> dict[str, Any]:
    """The keywords of a method, with a single type for each."""
    converters: dict[str, Any] = {
        "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
        "logit_bias": dict,
        "reasoning_effort": str,
        "schema": lambda schema: as_json("schema", schema),
        "tools": lambda tools: as_json("tools", tools),
    }
    checked = check_keywords(function, given, declared)
    return {name: converters[name](value) if name in converters else value for name, value in checked.items()}


def batch(name: str, given: Any, single: Any) -> tuple[list[Any], bool]:
    """The prompts of the type `single` in an argument, and whether it was a list of them."""
    if has_type(given, single):
        return [given], False
    check_type(name, given, single | Sequence[single])
    return list(given), True


def conversations(name: str, given: object) -> tuple[list[str], bool]:
    """Like `batch`, but gives the messages of each conversation as JSON."""
    found, is_batch = batch(name, given, Conversation)
    messages = [[{"role": "user", "content": it}] if isinstance(it, str) else it for it in found]
    return [as_json(name, [with_inline_images(name, message) for message in it]) for it in messages], is_batch


def with_inline_images(name: str, message: Json) -> Json:
    """A message in which each image that is a path or bytes has become a `data:` URL.

    A string is never taken for a path, so messages that a stranger has sent cannot name a file of this machine.
    """

    def inline(part: object) -> object:
        image = part.get("image_url") if isinstance(part, Mapping) else None
        url = image.get("url") if isinstance(image, Mapping) else image
        if not isinstance(part, Mapping) or not isinstance(url, os.PathLike | bytes):
            return part
        try:
            data = url if isinstance(url, bytes) else Path(url).read_bytes()
        except (OSError, ValueError) as error:
            raise InputError(f"`{name}` cannot be used: {error}") from None
        others = image if isinstance(image, Mapping) else {}
        return {**part, "image_url": {**others, "url": "data:;base64," + base64.b64encode(data).decode()}}

    content = message.get("content")
    if isinstance(content, str | bytes) or not isinstance(content, Sequence):
        return message
    return {**message, "content": [inline(part) for part in content]}


def as_json(name: str, value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False, default=as_plain)
    except TypeError as error:
        raise TypeError(f"`{name}` cannot be written as JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"`{name}` cannot be used: {error}") from None


def as_plain(value: object) -> object:
    """What JSON gets for a container that it has no type for."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray | memoryview):
        return list(value)
    raise TypeError(f"it holds a value of the type {type(value).__name__}")
