"""Launch settings without a search, and the neighbours that a search tries.

The constants were measured on an H200 with `python -m bench.tune`, but for `SEPARATE_ADDRESSES`,
which follows what ptxas reports.
"""

from collections.abc import Iterator
from dataclasses import replace

from loopfuse.compiler.triton.profile import Profile
from loopfuse.compiler.triton.tiling import Card, Choice, Strategy

PERSISTENT_ELEMENTS = 32768
"""The 32-bit values that one program can keep in registers, with room to compute."""

PEELED_WIDTH = 2048
"""From this length, an unaligned row is worth cutting into an aligned body and edges."""

SEPARATE_ADDRESSES = 64
"""How many single elements one thread can fetch at once without spilling registers."""

SPLIT_ELEMENTS = 32768
"""The least work for one program that is worth a second launch to share."""


def ceil_power(value: float) -> int:
    return 1 << max(int(value) - 1, 0).bit_length()


def floor_power(value: float) -> int:
    return 1 << max(int(value), 1).bit_length() - 1


def _snug(extent: int, limit: int) -> int:
    """The largest block up to `limit` that wastes no more than an eighth of its lanes."""
    block = min(ceil_power(extent), limit)
    while block > 32 and -extent % block * 8 > extent:
        block //= 2
    return block


def _warps(elements: int, per_thread: int, card: Card, most: int = 16) -> int:
    return min(floor_power(elements / (per_thread * card.warp_size)), most * 32 // card.warp_size)


def _per_thread(p: Profile, card: Card, traffic: int, least: int, most: int) -> int:
    """Enough elements for a thread to move about `traffic` bytes, if there are threads to spare."""
    wanted = min(max(floor_power(1.125 * traffic / max(p.bytes_per_element, 1)), least), most)
    return min(wanted, floor_power(p.elements / (512 * card.processors)))


def choose(p: Profile, card: Card, may_split: bool = True) -> Choice:
    if p.can_unroll:
        return Choice(Strategy.UNROLLED)
    if not p.sweeps:
        return _pointwise(p, card)
    if p.column_sums:
        return _with_column_sums(p, card)
    return (_outer if p.is_outer else _inner)(p, card, may_split)


def _pointwise(p: Profile, card: Card) -> Choice:
    is_peeled = p.rows > 1 and not p.is_aligned and p.width >= PEELED_WIDTH
    per_thread = _per_thread(p, card, 128, 4, 32 if is_peeled else 16 if p.work < 200 else 4)
    if p.elements >= 512 * card.processors:
        per_thread = max(per_thread, min(p.lanes, 8))
    if p.skips and not p.crosswise:
        per_thread = min(per_thread, floor_power(SEPARATE_ADDRESSES / p.skips))
    tile = 4 * card.warp_size * per_thread
    if p.crosswise:
        tile *= 4
        rows = _snug(p.crosswise, max(64, tile // ceil_power(p.width)))
        width = min(ceil_power(p.width), max(tile // rows, 1), 512)
        return Choice(Strategy.TRANSPOSE, rows, width, _warps(rows * width, 16, card))
    if is_peeled:
        return Choice(Strategy.ROWS, 1, _snug(p.width, tile), _warps(tile, per_thread, card))
    if p.rows > 1 and p.width >= 16 and (p.is_aligned or not p.is_joinable):
        # If the warps cover one row exactly, what rows share is loaded in the right layout.
        lanes = min(p.lanes, 8, per_thread)
        width = _snug(
            p.width, min(tile, max(4 * card.warp_size * lanes, tile // ceil_power(p.rows)))
        )
        warps = _warps(width, lanes, card, 4) if width >= 64 * lanes else 4
        rows = max(warps * card.warp_size * per_thread // width, 1)
        # Where no axis of a tile is contiguous, Triton 3.6 puts a warp's lanes in different rows.
        if rows == 1 or not p.skips:
            return Choice(Strategy.ROWS, min(rows, ceil_power(p.rows)), width, warps)
    return Choice(Strategy.FLAT, 1, tile)


def _stages(p: Profile) -> int:
    """A loop that computes much has few threads resident, and must load ahead instead."""
    return 3 if p.is_aligned and p.work >= 8 else 1


def _inner(p: Profile, card: Card, may_split: bool) -> Choice:
    width = ceil_power(p.width)
    if may_split and p.width >= SPLIT_ELEMENTS and p.rows < 2 * card.processors:
        block = 512 * min(p.lanes, 8)
        wanted = floor_power(8 * card.processors / max(p.rows, 1))
        chunks = min(wanted, floor_power(p.width / block))
        return Choice(Strategy.SPLIT, 1, block, 8, chunks, _stages(p))
    if p.bytes_per_element < 0.5 and p.rows >= 16 * card.processors and width > 256:
        # It reads the same few bytes for every row, so rows share each load.
        return Choice(Strategy.LOOPED, 8, min(width // 2, 1024), 4)
    registers = width * max(p.held, 2 if p.work >= 100 else 1)
    if registers <= PERSISTENT_ELEMENTS and (p.sweeps > 1 or width <= 4096):
        # With few warps on a row, its reductions need few barriers.
        per_thread = max(_per_thread(p, card, 256, 16, 64 if p.work < 100 else 16), 4)
        if not p.is_aligned and width < PEELED_WIDTH:  # each element has an address of its own
            per_thread = min(per_thread, 32)
        rows = max(card.warp_size * per_thread // width, 1)
        if width * p.held <= 128 and p.is_aligned:
            rows, per_thread = 2 * rows, max(per_thread // 2, 1)
        rows = 1 if p.width >= PEELED_WIDTH and not p.is_aligned else min(rows, ceil_power(p.rows))
        per_thread = min(per_thread, 32) if 2048 < width < 16384 else per_thread
        most = 32 if width <= 8192 else 16
        return Choice(
            Strategy.PERSISTENT, rows, width, _warps(rows * width, per_thread, card, most)
        )
    if p.rereads:  # few rows at a time, so that they are still cached for the next sweep
        block = min(8192 if p.width > 65536 else 4096, width)
        return Choice(Strategy.LOOPED, 1, block, _warps(block, 8, card))
    is_scan = not p.accumulators
    per_thread = 8 if is_scan else 16 if p.rows >= card.processors else 4
    warps = min(max(ceil_power(32 * card.processors / max(p.rows, 1)), 4), 16)
    block = min(warps * 32 * per_thread, width)
    stages = 3 if is_scan and p.is_aligned else 1
    return Choice(Strategy.LOOPED, 1, block, _warps(block, per_thread, card, warps), stages=stages)


def _outer(p: Profile, card: Card, may_split: bool) -> Choice:
    """Rows lie side by side in memory, so a tile takes many of them and a few steps of each."""
    width, least_rows = ceil_power(p.width), min(4 * p.lanes, ceil_power(p.rows))
    fits = width * p.held * least_rows <= PERSISTENT_ELEMENTS // 2
    if 16 < width <= 128 and p.sweeps == 1 and p.rows >= 64 * 16 * card.processors:
        return Choice(Strategy.LOOPED, 64, 8, 1)
    if width <= 64 or (p.sweeps > 1 and fits):
        per_thread = max(_per_thread(p, card, 256, 16, 64 if p.work < 100 else 16), 4)
        rows = min(max(card.warp_size * per_thread // width, least_rows), ceil_power(p.rows))
        return Choice(Strategy.PERSISTENT, rows, width, _warps(rows * width, per_thread, card))
    rows, stages = min(64, ceil_power(p.rows)), _stages(p)
    tile = 2048 if stages > 1 and p.accumulators == 1 else 1024
    if may_split and p.rows < rows * 4 * card.processors and p.elements >= 1 << 20:
        block = min(tile // rows, width)
        wanted = floor_power(16384 // tile * card.processors * rows / p.rows)
        if (chunks := min(wanted, floor_power(p.width / (4 * block)))) > 2:
            return Choice(
                Strategy.SPLIT, rows, block, 4 if p.accumulators == 1 else 2, chunks, stages
            )
    while rows > p.lanes and p.rows < rows * card.processors:
        rows //= 2
    is_starved = p.rows < 4 * rows * card.processors
    block = min((4096 if is_starved and p.accumulators < 3 else 2048) // rows, width)
    if block == width:
        return Choice(Strategy.PERSISTENT, rows, block, _warps(rows * block, 16, card, 8))
    return Choice(Strategy.LOOPED, rows, block, _warps(rows * block, 16, card, 8), stages=stages)


def _with_column_sums(p: Profile, card: Card) -> Choice:
    width = ceil_power(p.width)
    if p.is_outer or width * (p.held + p.column_sums) > 3 * PERSISTENT_ELEMENTS // 2:
        return Choice(Strategy.SEPARATE)
    is_light = p.sweeps == 1 and p.bytes_per_element < 5 and p.elements >= 1 << 23
    rows = max((8192 if is_light else 1024) // width, 1)
    warps = _warps(rows * width, 32 if is_light else 16 if p.bytes_per_element <= 8 else 8, card)
    resident = max(16 // warps, 1) * card.processors
    chunks = min(resident, ceil_power(p.rows / (2 * rows)))
    return Choice(Strategy.TOTALS, rows, width, warps, chunks, stages=3)


def neighbours(choice: Choice, p: Profile, card: Card) -> Iterator[Choice]:
    """The choices that differ from `choice` by one step."""
    strategy, full = choice.strategy, ceil_power(p.width)
    if strategy is Strategy.UNROLLED:
        yield choose(replace(p, can_unroll=False), card)
    if strategy in (Strategy.SEPARATE, Strategy.UNROLLED):
        return
    fields = [
        "warps",
        *["rows"] * (strategy is not Strategy.FLAT),
        *["width"] * (not strategy.holds_rows),
    ]
    fields += ["chunks"] * (strategy in (Strategy.SPLIT, Strategy.TOTALS))
    moves: list[tuple[str, ...]] = [(field,) for field in fields]
    moves += [(field, "warps") for field in fields if field in ("rows", "width")]
    options = [
        replace(choice, **{field: int(getattr(choice, field) * factor) for field in move})  # type: ignore[arg-type]
        for move in moves
        for factor in (0.5, 2)
    ]
    if "rows" in fields and "width" in fields:
        options += [
            replace(choice, rows=int(choice.rows * f), width=int(choice.width / f))
            for f in (0.5, 2)
        ]
    if strategy in (Strategy.LOOPED, Strategy.SPLIT, Strategy.TOTALS):
        options += [replace(choice, stages=stages) for stages in (1, 2, 3, 4)]
    if strategy is Strategy.ROWS:
        options.append(Choice(Strategy.FLAT, 1, choice.rows * choice.width, choice.warps))
    elif strategy is Strategy.TOTALS:
        options.append(Choice(Strategy.SEPARATE))
    elif strategy is Strategy.PERSISTENT:
        options.append(replace(choice, strategy=Strategy.LOOPED, width=full // 4))
    elif strategy is Strategy.SPLIT:
        options.append(replace(choice, strategy=Strategy.LOOPED, chunks=1))
    elif strategy is Strategy.LOOPED:
        options.append(replace(choice, strategy=Strategy.SPLIT, chunks=4))
        options.append(Choice(Strategy.PERSISTENT, choice.rows, full, 1024 // card.warp_size))
    for option in options:
        threads, tile = option.warps * card.warp_size, option.rows * option.width
        if option.rows > ceil_power(max(p.rows, p.crosswise)):
            continue
        is_sane = min(option.rows, option.width, option.warps, option.chunks) >= 1
        if option != choice and is_sane and threads <= 1024 and tile <= 64 * threads:
            yield option
