"""Decides whether a checkpoint's place in the data still holds."""

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_jit import formats
from lit_jit.data.order import refuse_changes
from lit_jit.data.packing.schedule import Packer
from lit_jit.data.prepared import PreparedData

_DECIDED_BY_TOKENS = (formats.DATA_CHECKSUM_KEY, "seq_length")


def check_resumed(saved: formats.Settings, now: formats.Settings, prepared: PreparedData, is_older: bool) -> None:
    """`is_older` says that 0.2.0 saved the checkpoint. Data that it read rightly must still be the same."""
    if not is_older:
        refuse_changes(saved, now)
        return
    same_tokens = saved[formats.DATA_CHECKSUM_KEY] == now[formats.DATA_CHECKSUM_KEY]
    exempt = _DECIDED_BY_TOKENS if prepared.has_corrections and not same_tokens else ()
    refuse_changes({key: value for key, value in saved.items() if key not in exempt}, now)
    if not same_tokens or _has_other_rows(prepared, now["seed"]):
        rank_zero_warn(
            "This run was started by lit_jit 0.2.0, which made other tokens or rows of this data (see the changelog). "
            "It goes on from its weights, optimizer and step with today's, so the rest of this epoch may repeat or "
            "miss examples."
        )


def _has_other_rows(prepared: PreparedData, seed: object) -> bool:
    """0.2.0 did not spread the copies of an example."""
    assert isinstance(seed, int)
    split = prepared.splits["train"]
    unspread = Packer(split.table, split.packing, prepared.thresholds).schedule(prepared.row_length, seed)
    return unspread.rows != split.schedule.rows
