"""Takes the place of `shardlens.jobs` in a worker that tests start without torch."""

import builtins
import os
import runpy
import signal
import sys
import traceback


class TimedOut(BaseException):
    pass


def prepare():
    import profile  # noqa: F401 (a name that users also give their modules)


def run(request, send, snapshots=None, siblings=None):
    def time_out(*_):
        raise TimedOut

    builtins.FIRST_PROCESS = os.getpid()
    request = (siblings and siblings.fork(is_safe="START_APART" not in request.env)) or request
    send([["begin", {"rank": request.rank, "world_size": request.world_size, "torch": "none"}]])
    signal.signal(signal.SIGALRM, time_out)
    os.environ.update(request.env)
    sys.path.insert(0, os.path.dirname(request.script))
    builtins.tell = lambda value: send([["fact", {"kind": "told", "value": value}]])
    last = [["end", "finished"]]
    try:
        runpy.run_path(request.script, run_name="__main__")
    except TimedOut:
        last = [["fact", {"kind": "limit", "message": "timed out"}], ["end", "stopped"]]
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            fact = {"kind": "exception", "type": type(error).__name__, "message": str(error)}
            last = [["fact", fact | {"traceback": traceback.format_exc()}], ["end", "raised"]]
    send(last)
