"""Running generated Python so that tracebacks, and Triton, can find its source."""

import hashlib
import linecache
import weakref
from typing import Any


class _Listing:
    """Keeps a source in `linecache` for as long as any code that was made from it lives."""

    def __init__(self, filename: str, source: str) -> None:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        weakref.finalize(self, linecache.cache.pop, filename, None)


_listings: weakref.WeakValueDictionary[str, _Listing] = weakref.WeakValueDictionary()


def execute(source: str, names: dict[str, Any]) -> dict[str, Any]:
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"<loopfuse {digest}>"
    listing = _listings[filename] = _listings.get(filename) or _Listing(filename, source)
    # It has no `__name__`, which Dynamo would import on tracing a call to a frozen module.
    namespace = {"__listing__": listing, **names}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
