"""A compiler and runtime for DeepSeek models.

>>> import dsc
>>> engine = dsc.Engine("smollm2-135m")
>>> engine.chat("What is the capital of France?", temperature=0).content
'The capital of France is Paris.'
"""

from . import _host, _native
from ._engine import Engine
from ._errors import Error, InputError
from ._keywords import ChatOptions, Options, Settings
from ._results import Piece, Reply, Score, Stream, ToolCall

__all__ = [
    "ChatOptions",
    "Engine",
    "Error",
    "InputError",
    "Options",
    "Piece",
    "Reply",
    "Score",
    "Settings",
    "Stream",
    "ToolCall",
]
__version__ = _native.VERSION

_host.introduce()
