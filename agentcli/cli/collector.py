"""The garbage collector is off during start-up. A command that goes on for long turns it on again."""

import gc


def resume_garbage_collection() -> None:
    gc.freeze()
    gc.set_threshold(50_000)  # a stream makes objects by the thousand, and hardly a cycle
    gc.enable()
