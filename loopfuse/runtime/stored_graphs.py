"""CPU graphs on disk as their printed programs, so that a warm start only has to trace."""

import io
import pickle
from typing import Any

import torch

from loopfuse.lowering.fingerprint import Fingerprint
from loopfuse.runtime import cache, toolchain
from loopfuse.runtime.link import Program


class Entry:
    """Make it before lowering, which may add guards. A hit adds them again."""

    def __init__(self, graph: Fingerprint, settings: object) -> None:
        key = (
            graph.key,
            settings,
            toolchain.processor(),
            torch.cpu.get_capabilities(),
            torch.__version__,
            cache.hash_own_source(),
        )
        self._graph, self._path = graph, cache.path_for(key, ".graph")
        self._known_guards = len(graph.environment.guards) if graph.environment else 0

    def load(self) -> Program | None:
        if (data := cache.read(self._path)) is None:
            return None
        objects = self._graph.objects

        class Reader(pickle.Unpickler):
            def persistent_load(self, place: int) -> object:
                return objects[place]

        stored: tuple[Program, list[object]] = Reader(io.BytesIO(data)).load()
        program, guards = stored
        for guard in guards:
            self._graph.environment.evaluate_expr(guard)
        return program

    def store(self, program: Program) -> None:
        places = {id(each): place for place, each in enumerate(self._graph.objects)}

        class Writer(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return places.get(id(value))

        environment = self._graph.environment
        guards = (
            [guard.expr for guard in environment.guards[self._known_guards :]]
            if environment
            else []
        )
        Writer(data := io.BytesIO()).dump((program, guards))
        cache.write(self._path, data.getvalue())
