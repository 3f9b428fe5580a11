"""The check that no two different barriers in one process have the same `collective_id`."""

from collections.abc import Iterable

from pallas_aot.payloads.barriers import derive_collective_id
from pallas_aot.payloads.errors import ShardingError
from pallas_aot.payloads.formatting import escape_control_characters

_barrier_keys_by_id: dict[int, str] = {}


def register_barriers(barrier_keys: Iterable[str]) -> None:
    """Record the barriers of a program that is being loaded. Raise ShardingError if another has the same id."""
    for barrier_key in barrier_keys:
        collective_id = derive_collective_id(barrier_key)
        registered_key = _barrier_keys_by_id.setdefault(collective_id, barrier_key)
        if registered_key != barrier_key:
            raise ShardingError(
                f"The barriers with {escape_control_characters(registered_key)} and "
                f"{escape_control_characters(barrier_key)} both have the collective_id {collective_id}, "
                "which could corrupt data. Change the `tag` of one barrier, and run `pallas-aot build`."
            )
