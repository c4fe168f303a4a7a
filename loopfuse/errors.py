"""The errors that loopfuse raises, and short accounts of other people's."""

import os
import traceback

import loopfuse


class UsageError(ValueError):
    """The user's to mend. The command line prints it without a traceback."""


class VerificationError(RuntimeError):
    """Under `verify`, a kernel's result was not that of the operators that it replaced."""


class InternalError(RuntimeError):
    """A bug of loopfuse's."""


def summary(error: BaseException) -> str:
    """An exception's first lines, and the innermost line of the user's that led to it."""
    import torch

    ours = tuple(os.path.dirname(m.__file__ or "") + os.sep for m in (torch, loopfuse, os))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if ("site-packages" in frame.filename and not frame.filename.startswith(ours[:2]))
        or not frame.filename.startswith((*ours, "<"))
    ]
    text = f"{type(error).__name__}: " + str(error).strip().partition("\n\n")[0][:400]
    if frames:
        text += f"\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}"
    return text
