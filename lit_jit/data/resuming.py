"""Decides whether a checkpoint's place in the data still holds."""

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_jit import formats
from lit_jit.data.order import refuse_changes
from lit_jit.data.prepared import PreparedData

_DECIDED_BY_TOKENS = (formats.DATA_CHECKSUM_KEY, "seq_length")


def check_resumed(saved: formats.Settings, now: formats.Settings, prepared: PreparedData, may_differ: bool) -> None:
    """`may_differ` says that the release which saved the checkpoint made other tokens or rows of such data."""
    if not may_differ:
        refuse_changes(saved, now)
        return
    same_tokens = saved[formats.DATA_CHECKSUM_KEY] == now[formats.DATA_CHECKSUM_KEY]
    exempt = () if same_tokens else _DECIDED_BY_TOKENS
    refuse_changes({key: value for key, value in saved.items() if key not in exempt}, now)
    if not same_tokens or prepared.splits["train"].schedule.has_spread_copies:
        rank_zero_warn(
            "This run was started by lit_jit 0.2.0, which made other tokens or rows of this data (see the changelog). "
            "It goes on from its weights, optimizer and step with today's, so the rest of this epoch may repeat or "
            "miss examples."
        )
