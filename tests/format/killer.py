"""Runs Writers that are killed at a chosen change to the disk: a JSON order a line in, an outcome a line out.

Each runs in a fork of this process, which has paid for the imports once.
"""

import json
import os
import signal
import sys
import tempfile
import traceback

from tests.format import sets


def is_change(event, arguments):
    if event == "open":
        return bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    return event in ("os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir")


def run(dest, numbers, make, options, at):
    changes = 0

    def audit(event, arguments):
        nonlocal changes
        if is_change(event, arguments):
            changes += 1
            if changes == at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    sets.write(dest, numbers, getattr(sets, make), **options)


def serve():
    os.fsync = lambda descriptor: None  # for speed; a kill loses nothing unflushed
    with tempfile.TemporaryDirectory() as folder:
        sets.write(sets.copy_of_format_1(f"{folder}/set"), [20], sets.sample_like_format_1, append=True)
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                run(**json.loads(line))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print({0: "finished", -signal.SIGKILL: "killed"}.get(code, f"exit {code}"), flush=True)


if __name__ == "__main__":
    serve()
