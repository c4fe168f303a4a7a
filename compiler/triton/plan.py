"""A launch at real sizes: the programs to run, and the scratch memory between them."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from loopfuse.compiler.buffer import Buffer
from loopfuse.compiler.host import Launch
from loopfuse.compiler.index import Sizes, volume
from loopfuse.compiler.products import products_in
from loopfuse.compiler.split import scratch_buffers
from loopfuse.compiler.triton import products, program
from loopfuse.compiler.triton.choose import ceil_power, choose, neighbours
from loopfuse.compiler.triton.printer import Body, print_body
from loopfuse.compiler.triton.profile import Profile, profile
from loopfuse.compiler.triton.schedule import Scheduler
from loopfuse.compiler.triton.tiling import Card, Choice, Strategy, Tiled


@dataclass(frozen=True)
class Plan:
    programs: tuple[program.Program, ...]
    scratch: tuple[Buffer, ...]
    parts: tuple[Tiled, ...]
    sizes: Sizes

    @property
    def bytes_moved(self) -> int:
        return sum(part.bytes_moved(self.sizes) for part in self.parts)


class Planner:
    def __init__(self, launch: Launch, card: Card) -> None:
        self.launch, self.card = launch, card
        self._scheduler = Scheduler(card)
        self._bodies: dict[Tiled, Body] = {}
        self._bundles_totals = len(launch.kernels) > 1 and bool(launch.kernels[0].inner)

    def profile(self, sizes: Sizes) -> Profile:
        """A bundle's kernels all take the tiling of the largest."""
        profiles = [profile(kernel, sizes) for kernel in self.launch.kernels]
        largest = max(profiles, key=lambda each: each.elements)
        if len(profiles) == 1:
            return largest
        # Each thread first has to find its kernel, so it should then have more to do.
        elements = sum(each.elements for each in profiles)
        return replace(
            largest, elements=elements, bytes_per_element=min(largest.bytes_per_element, 8)
        )

    def default(self, sizes: Sizes) -> Choice:
        if products_in(self.launch.kernels[0].nodes):
            return products.CHOICES[0]
        if self._bundles_totals:
            return Choice(Strategy.SPLIT, 1, 4096, 8, chunks=8 * self.card.processors)
        return choose(self.profile(sizes), self.card)

    def neighbours(self, choice: Choice, sizes: Sizes) -> list[Choice]:
        if choice.strategy is Strategy.PRODUCT:
            return products.CHOICES
        found = neighbours(choice, self.profile(sizes), self.card)
        return [c for c in found if c.strategy is Strategy.SPLIT or not self._bundles_totals]

    def allows(self, choice: Choice, sizes: Sizes) -> bool:
        """Whether a choice that was made for other sizes is right for these."""
        if choice.strategy is Strategy.UNROLLED:
            return self.profile(sizes).can_unroll
        return not choice.strategy.holds_rows or self.profile(sizes).width <= choice.width

    def _realise_each(self, choice: Choice, sizes: Sizes) -> Iterator[list[Tiled]]:
        """Bundled totals share out the chunks by their lengths, and finish with the same warps."""
        kernels = self.launch.kernels
        if not self._bundles_totals:
            yield from (self._scheduler.realise(kernel, choice, sizes) for kernel in kernels)
            return
        lengths = [volume(kernel.inner).evaluate(sizes) for kernel in kernels]
        for kernel, length in zip(kernels, lengths, strict=True):
            share = ceil_power(choice.chunks * length / max(sum(lengths), 1))
            partial, final = self._scheduler.realise(kernel, replace(choice, chunks=share), sizes)
            yield [partial, replace(final, warps=4)]

    def plan(self, choice: Choice, sizes: Sizes, unaligned: Container[Buffer] = ()) -> Plan:
        assert self.allows(choice, sizes)
        kernels = self.launch.kernels
        rounds = list(zip(*self._realise_each(choice, sizes), strict=True))
        parts = [part for together in rounds for part in together]
        for part in parts:
            if part not in self._bodies:
                self._bodies[part] = print_body(part, is_shared=len(kernels) > 1)
        printed = [[(part, self._bodies[part]) for part in together] for together in rounds]
        if len(kernels) > 1:
            programs = [program.bundle(each, self.card, sizes, unaligned) for each in printed]
        else:
            programs = [program.single(*each, self.card, sizes, unaligned) for (each,) in printed]
        return Plan(
            tuple(each for each in programs if each.count),
            tuple(scratch_buffers(kernels, [part.kernel for part in parts])),
            tuple(parts),
            sizes,
        )
