"""The exceptions that carry dsc's messages."""


class Error(RuntimeError):
    """A model could not be found, loaded or run.

    Attributes:
        message: The cause, as the command line would print it.
        help: Advice, if there is any. Where it names a flag, such as `--max-context`, use the keyword `max_context`.
        index: The place in its batch of a prompt that was refused.
    """

    def __init__(self, message: str, help: str | None = None) -> None:
        super().__init__(message, help)
        self.message = message
        self.help = help
        self.index: int | None = None

    def __str__(self) -> str:
        place = "" if self.index is None else f"prompt {self.index} of the batch: "
        return place + self.message + (f"\n  help: {self.help}" if self.help else "")


class InputError(Error, ValueError):
    """A prompt or a keyword has a value that cannot be used. Nothing was run, and the engine is as it was."""
