"""Tells the native module what it cannot find out about the Python that it runs in."""

import os
import sys

from . import _native

# A worker imports the native module alone, which is quicker than importing the package.
WORKER = "import sys; sys.path.insert(0, sys.argv[1]); import _native; _native.become_worker()"


def introduce() -> None:
    """Say where pip has put NVIDIA's libraries, and how to start the workers that confine chat templates."""
    folders = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
    _native.set_package_folders([folder for folder in folders if os.path.isdir(os.path.join(folder, "nvidia"))])
    # The executable of a frozen application would start that application again.
    if sys.executable and not getattr(sys, "frozen", False):
        _native.set_worker_command(sys.executable, ["-I", "-S", "-c", WORKER, os.path.dirname(_native.__file__)])
