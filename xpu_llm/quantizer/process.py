"""The process of `xpu-llm quantize`: `python -m xpu_llm.quantizer.process COMMAND_PID`."""

import ctypes
import os
import signal
import sys

import msgspec

from xpu_llm.backends.faults import is_out_of_memory
from xpu_llm.base.errors import RefusedError, UserError
from xpu_llm.ipc.messages import Failed
from xpu_llm.quantizer.quantizer import Quantizer
from xpu_llm.quantizer.task import FromQuantizer, Progress, Task

_PR_SET_PDEATHSIG = 1


def _send(message: FromQuantizer) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != int(sys.argv[1]):  # it ended before that call
        return
    task = msgspec.json.decode(sys.stdin.buffer.read(), type=Task)
    try:
        quantizer = Quantizer(task, lambda stage, share: _send(Progress(stage, share)))
        result = quantizer.run()
        # Until here there was nothing to clean up, so the signal could end the process at once.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        quantizer.save()
        _send(result)
    except UserError as error:
        _send(Failed(str(error), error.exit_status))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _send(Failed(f"The quantizer ran out of memory ({error}).", RefusedError.exit_status))


if __name__ == "__main__":
    main()
