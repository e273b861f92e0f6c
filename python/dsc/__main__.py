"""The `dsc` command, which runs the same code as the binary."""

import os
import signal
import sys

from . import _native


def main() -> int:
    """Put the process in the state that a Rust program starts in, run the command, and return its exit status."""
    # Python's handler would only note Ctrl-C. Python leaves the signal ignored if it was so, and so does this.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # If a standard stream is closed, the next file to be opened would take its number and receive its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    return _native.run_command(["dsc", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
