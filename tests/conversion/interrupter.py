"""Runs conversions that are cut short at a chosen point: a JSON order a line in, a JSON outcome a line out.

Each runs in a fork of this process, which has no threads and has paid for the imports once.
"""

import errno
import json
import os
import resource
import signal
import sys
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.compute
from PIL import Image

import wdsgen

PACKAGE = str(Path(wdsgen.__file__).parent)


def is_change(event, arguments):
    if event == "open":
        return bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    return event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")


def run(src, dest, options, fault=None, clock=None, at=None):
    """`clock` counts points: each "change" to a file, each "call" in wdsgen, or each report of "progress"."""
    ticks = 0

    def tick():
        nonlocal ticks
        ticks += 1
        if ticks == at and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if ticks == at and fault == "ctrl-c":
            os.killpg(0, signal.SIGINT)  # as a terminal does; the group is this fork and its workers

    def audit(event, arguments):
        if is_change(event, arguments):
            tick()
            if fault == "full" and ticks >= at and event not in ("os.remove", "os.rmdir"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if clock == "change":
        sys.addaudithook(audit)
    elif clock == "call":
        sys.setprofile(lambda frame, *_: frame.f_code.co_filename.startswith(PACKAGE) and tick())
    elif fault == "quota":
        resource.setrlimit(resource.RLIMIT_FSIZE, (at, at))
    progress = (lambda done, total: 0 < done < total and tick()) if clock == "progress" else None
    try:
        wdsgen.convert(src, dest, progress=progress, **options)
        return {"end": "finished", "ticks": ticks}
    except wdsgen.WdsgenError as error:
        return {"end": "refused", "message": str(error)}
    except KeyboardInterrupt:
        return {"end": "interrupted"}


def serve():
    wdsgen.convert  # noqa: B018 (imports it)
    Image.init()
    pa.array([0]).to_numpy()  # Arrow imports pandas, if it is there, on first use
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                os.setsid()
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.alarm(60)
                print(json.dumps(run(**json.loads(line))), flush=True)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print(json.dumps({"end": "killed" if code == -signal.SIGKILL else f"exit {code}"}), flush=True)


if __name__ == "__main__":
    serve()
