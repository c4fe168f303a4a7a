"""What a target tells fusion about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prices:
    """What a target's work costs, in the bytes that it could move in the same time."""

    launch: int
    operation: float
    free_work: int
    """The operations that hide behind the load that they replace."""
    longest_run: int
    """How many neighbouring elements can share one evaluation of what is the same for them."""
    pieces: int
    """How many pieces of a concatenation one step of a loop may compute and store."""
    max_matmuls: int
    """How many matmuls with a common operand one kernel may hold the tiles of."""
    bundled_kernels: int
    """How many independent kernels one launch may hold."""
    bundles_totals: bool
    """Whether reductions to scalars are bundled too."""
    bundles_temporaries: bool
    """Whether a saved launch is worth keeping several kernels' large results alive at once."""
