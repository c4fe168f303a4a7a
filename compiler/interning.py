"""Hash-consing: values built from equal arguments are the same object."""

import threading
from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.Lock()


class Interned(type):
    """Metaclass of immutable classes whose instances compare and hash by identity."""

    def __call__[T](cls: type[T], *args: Any) -> T:
        key = (cls, *args)
        instance: T | None = _instances.get(key)
        if instance is None:
            fresh = type.__call__(cls, *args)
            with _lock:
                instance = _instances.setdefault(key, fresh)
        return instance
