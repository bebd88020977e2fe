"""torch's random state on the devices that a piece of code uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


class RandomState:
    """The state at the moment this is made."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._host = torch.get_rng_state()
        self._accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Draws inside start from this state, and those afterwards go on as if there had been none."""
        now = RandomState(self._accelerators)
        self.apply()
        try:
            yield
        finally:
            now.apply()

    @contextmanager
    def put_back_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.apply()
            raise

    def is_current(self) -> bool:
        now = RandomState(self._accelerators)
        pairs = zip([self._host, *self._accelerators.values()], [now._host, *now._accelerators.values()], strict=True)
        return all(torch.equal(before, after) for before, after in pairs)

    def apply(self) -> None:
        torch.set_rng_state(self._host)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
