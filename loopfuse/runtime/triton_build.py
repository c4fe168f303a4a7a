"""Compiles Triton variants for a card, which need not be present, and keeps the binaries."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from loopfuse.compiler.triton.program import Variant
from loopfuse.compiler.triton.tiling import Card
from loopfuse.runtime import cache
from loopfuse.runtime.modules import execute
from loopfuse.runtime.native import core_count

H100 = Card("cuda", 90, processors=132)


@dataclass(frozen=True)
class Binary:
    image: bytes
    shared_bytes: int


def compile_variant(variant: Variant, card: Card) -> Any:
    """Triton's own compiled kernel, with its intermediate forms."""
    namespace = execute(variant.source, {"__name__": "loopfuse_kernel"})
    for name, value in list(namespace.items()):
        if isinstance(value, InterpretedFunction):  # what `triton.jit` gives under TRITON_INTERPRET
            namespace[name] = triton.JITFunction(value.fn)
    function = namespace[variant.name]
    signature = dict(zip(function.arg_names, variant.types, strict=True))
    hints = {(at,): [["tt.divisibility", d]] for at, d in enumerate(variant.divisors) if d > 1}
    source = triton.compiler.ASTSource(function, signature, {}, hints)
    options = _get_options(card) | {"num_warps": variant.warps}
    return triton.compile(source, _get_target(card), options)


def _get_target(card: Card) -> GPUTarget:
    return GPUTarget(card.backend, card.architecture, card.warp_size)


def _get_options(card: Card) -> dict[str, object]:
    options: dict[str, object] = {
        "num_stages": 1,
        "enable_fp_fusion": False,
        "debug": True,  # without it, index checks are dropped
        "sanitize_overflow": False,
    }
    return options | ({"enable_reflect_ftz": False} if card.backend == "cuda" else {})


def describe_toolchain(card: Card) -> tuple[object, ...]:
    """Return all that a binary for `card` depends on, apart from its source: Triton's
    build, the assembler's version, the options with libdevice's digest, and the environment."""
    backend = triton.compiler.make_backend(_get_target(card))
    return (
        triton.__version__,
        Path(libtriton.__file__).stat().st_size,
        backend.hash(),
        backend.parse_options(_get_options(card)).hash(),
        sorted(libtriton.get_cache_invalidating_env_vars().items()),
        triton.knobs.nvidia.ptxas_options,
        triton.knobs.compilation.override and triton.knobs.cache.override_dir,
    )


def _path(variant: Variant, card: Card) -> Path:
    return cache.path_for((variant, describe_toolchain(card)), ".cubin")


def binary(variant: Variant, card: Card) -> Binary:
    """An entry is a line of JSON and the cubin. Reading it spares starting Triton's compiler."""

    def make() -> bytes:
        compiled = compile_variant(variant, card)
        assert not compiled.metadata.global_scratch_size
        header = json.dumps({"shared_bytes": compiled.metadata.shared}).encode()
        return header + b"\n" + bytes(compiled.asm["cubin"])

    header, image = cache.obtain(_path(variant, card), make).split(b"\n", 1)
    return Binary(image, **json.loads(header))


def build_all(variants: Iterable[Variant], card: Card) -> None:
    build = binary if card.backend == "cuda" else compile_variant
    missing = [variant for variant in dict.fromkeys(variants) if not _path(variant, card).exists()]
    with ThreadPoolExecutor(core_count()) as pool:
        list(pool.map(lambda variant: build(variant, card), missing))
