"""Running the user's real command as if it were this process: with its streams, its signals and its exit status."""

import os
import signal
import subprocess
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from sweeper.errors import BadInput
from sweeper.launch import processes

FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
FORWARDED |= {signal.SIGALRM, signal.SIGXCPU}
POLL_S = 1
SI_KERNEL = 0x80  # a terminal's signal, which the command gets too


def run(command: Sequence[str], env: Mapping[str, str], meanwhile: Callable[[], None] = lambda: None) -> int:
    """Returns its exit status, or minus the signal that ended it. `meanwhile` is called every so often."""
    awaited = {*FORWARDED, signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # The mask is this thread's alone, and a signal that reaches one of NumPy's threads must not end the process.
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda each, _: arrived.append(each)) for number in awaited}

    def as_before() -> None:
        processes.end_with_parent()
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_IGN if handler is signal.SIG_IGN else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    try:
        try:
            child = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=as_before)
        except OSError as error:
            raise BadInput(f"{command[0]} cannot be started: {error.strerror}.") from error
        while child.poll() is None:
            sent = signal.sigtimedwait(awaited, POLL_S)
            if sent and (sent.si_code != SI_KERNEL or sent.si_signo == signal.SIGHUP):
                arrived.append(sent.si_signo)
            while arrived:
                number = arrived.pop(0)
                if number in FORWARDED:
                    child.send_signal(number)
            try:
                meanwhile()
            except Exception:  # this process must not end, since the command would end with it
                traceback.print_exc()
                meanwhile = lambda: None  # noqa: E731
        return child.returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def end_by(number: int) -> None:
    """End this process by the signal that ended the command, which a shell tells from any exit status."""
    with suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
