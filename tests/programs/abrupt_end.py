"""abrupt_end.py DIRECTORY HOW: save step 1, start saving step 2, and end in one of several ways."""

import os
import signal
import sys
import time
from pathlib import Path

import jax.numpy as jnp

import perfkit

directory, how = Path(sys.argv[1]), sys.argv[2]


def main():
    checkpointer = perfkit.Checkpointer(directory, handle_signals=how == "late signal")
    checkpointer.save(1, {"w": jnp.full(8, 1.0)})
    checkpointer.wait()
    if how in ("kill", "fail"):
        rename = os.rename

        def instead_of_committing(source, target, **options):
            if Path(target).name != "2":
                return rename(source, target, **options)
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("no space left")

        os.rename = instead_of_committing
    checkpointer.save(2, {"w": jnp.full(8, 2.0)})
    if how == "raise":
        raise RuntimeError("the script's own error")
    if how == "exit":
        sys.exit(3)
    if how == "hold":
        checkpointer.wait()
        print("saved", flush=True)
        time.sleep(300)
    if how == "late signal":
        signal.raise_signal(signal.SIGTERM)
        print("evaluated")
        checkpointer.close()
        print("carried on")


main()
