"""The settings that `torch.compile(..., mode=..., options=...)` can give."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from loopfuse.lowering.builder import Settings

_TARGETS = ("auto", "triton")

_MODES: dict[str, dict[str, object]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    autotune: bool = False
    cuda_graphs: bool = False
    eager_random: bool = False
    verify: bool = False

    @property
    def for_lowering(self) -> Settings:
        return Settings(self.eager_random, cpu_is_cpp=self.target != "triton")


def parse_options(mode: str | None, options: Mapping[str, object] | None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"loopfuse has no mode {mode!r}. The modes are: {', '.join(_MODES)}")
    given = {**_MODES[mode or "default"], **(options or {})}
    names = [field.name for field in fields(Options)]
    for name, value in given.items():
        if name not in names:
            raise ValueError(
                f"loopfuse has no option {name!r}. The options are: {', '.join(names)}"
            )
        allowed = _TARGETS if name == "target" else (True, False)
        if value not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise ValueError(f"loopfuse's option {name!r} must be {choices}, not {value!r}")
    return Options(**given)  # type: ignore[arg-type]
