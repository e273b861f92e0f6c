"""Threads, dropped streams, Ctrl-C, forks, and the end of an engine or of the interpreter."""

import signal
import socket
import unittest
from concurrent.futures import ThreadPoolExecutor

from support import LLAMA, PATIENCE, endless_model, engine, folder, python

# Each child has room for one request, so a request that lives on keeps every later one waiting.
CHILD = """
import os, signal, sys, threading, dsc
engine = dsc.Engine(sys.argv[1], target="cpu", threads=1)
endless = {"ignore_eos": True, "temperature": 1}
def answer():
    print(len(engine.generate([5], max_tokens=3, ignore_eos=True).token_ids))
"""


class Lifetime(unittest.TestCase):
    def expect(self, code, output):
        child = python(CHILD + code, endless_model())
        try:
            printed, errors = child.communicate(timeout=PATIENCE)
        finally:
            child.kill()
        self.assertEqual((child.returncode, printed.split()), (0, output.split()), errors)

    def test_threads_get_the_replies_that_they_would_get_alone(self):
        def ask(seed):
            options = {"max_tokens": 16, "temperature": 1, "seed": seed}
            return llama.chat(f"Question {seed}", **options), "".join(llama.stream([5, seed], **options))

        llama = engine(LLAMA)
        with ThreadPoolExecutor(12) as pool:
            self.assertEqual(list(pool.map(ask, range(24), timeout=PATIENCE)), list(map(ask, range(24))))

    def test_a_stream_that_is_dropped_or_closed_frees_its_request(self):
        code = """
for _ in engine.stream("Hello", **endless):
    break
answer()
engine.stream(["Hello", "Hi"], **endless)
answer()
with engine.stream("Hello", **endless) as kept:
    next(kept)
answer()
print(list(kept), kept.reply.finish_reason)
"""
        self.expect(code, "3 3 3 [] None")

    def test_a_stream_that_is_not_read_holds_nothing_up(self):
        self.expect('kept = engine.stream("Hello", max_tokens=9, **endless)\nanswer()\nprint(len(list(kept)))', "3 9")

    def test_ctrl_c_cancels_a_call_and_the_gil_is_free_meanwhile(self):
        # The timer's thread can only send its signal if the call has released the GIL.
        code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
calls = [
    lambda: engine.chat("Hello", **endless),
    lambda: engine.generate([[5], [6]], **endless),
    lambda: engine.score([5] * 1000000),
    lambda: next(engine.stream([5] * 1000000)),
]
kept = []
for call in calls:
    try:
        threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
        call()
    except KeyboardInterrupt as interrupt:
        kept.append(interrupt)
        answer()
"""
        self.expect(code, "3 3 3 3")

    def test_ctrl_c_ends_the_wait_for_a_model(self):
        code = """
import os, signal, sys, dsc
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(HF_ENDPOINT=sys.argv[1], HF_HOME=sys.argv[2], HF_HUB_CACHE=sys.argv[2], HF_HUB_OFFLINE="0")
os.environ.update(no_proxy="127.0.0.1", NO_PROXY="127.0.0.1", HF_TOKEN="")
dsc.Engine("owner/model", target="cpu")
"""
        # This hub takes a connection and never answers.
        with socket.create_server(("127.0.0.1", 0)) as hub:
            hub.settimeout(PATIENCE)
            child = python(code, f"http://127.0.0.1:{hub.getsockname()[1]}", folder())
            self.addCleanup(child.kill)
            with hub.accept()[0]:
                child.send_signal(signal.SIGINT)
                errors = child.communicate(timeout=PATIENCE)[1]
        self.assertEqual(child.returncode, -signal.SIGINT, errors)
        self.assertNotIn("dsc._errors", errors)

    def test_the_interpreter_exits_while_requests_run(self):
        code = """
kept = engine.stream("Hello", **endless)
threading.Thread(target=lambda: engine.chat("Hello", **endless), daemon=True).start()
print(len(next(kept).token_ids))
"""
        self.expect(code, "1")

    def test_closing_fails_the_calls_of_other_threads(self):
        code = """
kept = engine.stream("Hello", **endless)
threading.Timer(0.5, engine.close).start()
for call in lambda: list(kept), answer:
    try:
        call()
    except dsc.Error as error:
        print(error.message.split()[-1])
engine.close()
"""
        self.expect(code, "closed closed")

    def test_a_fork_is_refused_and_does_not_hang(self):
        code = """
if os.fork() == 0:
    try:
        answer()
    except dsc.Error as error:
        print("fork" in error.message)
    del engine
    sys.exit()
print(os.wait()[1])
answer()
"""
        self.expect(code, "True 0 3")

    def test_a_model_is_freed_with_its_last_stream_and_no_worker_keeps_it(self):
        code = """
def is_child(process):
    try:
        return f"PPid:\\t{os.getpid()}\\n" in open(f"/proc/{process}/status").read()
    except OSError:
        return False
def count_holders():
    children = [it for it in os.listdir("/proc") if it.isdigit() and is_child(it)]
    print(len(children), sum("model.safetensors" in open(f"/proc/{it}/maps").read() for it in ["self", *children]))
stream = engine.stream("Hello", max_tokens=5, **endless)
del engine
print(len(list(stream)))
count_holders()
del stream
count_holders()
"""
        self.expect(code, "5  1 1  1 0")
