"""Pages of sequences' state on the device."""

from collections.abc import Mapping

from prism.backends.cuda.device import Device, OutOfDeviceMemory
from prism.backends.interface import Store

_BLOCK = 2 << 20


def cost(nbytes: int) -> int:
    """What an allocation really takes: the driver fills blocks of 2 MiB, with many or with part."""
    return nbytes + -nbytes % _BLOCK if nbytes > _BLOCK else nbytes and _BLOCK // (_BLOCK // nbytes)


class DevicePages:
    """Pages that nothing refers to are used again, since allocating and freeing are slow."""

    def __init__(self, device: Device, page_bytes: Mapping[Store, int]) -> None:
        self._device, self._page_bytes = device, page_bytes
        self._spare: dict[Store, list[int]] = {store: [] for store in Store}

    def take(self, store: Store, original: int = 0) -> int:
        """A copy of another page, or else zeros. A kind that no layer here uses has address 0."""
        if not (nbytes := self._page_bytes[store]):
            return 0
        with self._device as device:
            address = self._spare[store].pop() if self._spare[store] else self._allocate(nbytes)
            if original:
                device.copy(address, original, nbytes)
            else:
                device.clear(address, nbytes)
        return address

    def give_back(self, store: Store, address: int) -> None:
        """Any thread may call this. Work that still reads the page is ahead in the stream."""
        if address:
            self._spare[store].append(address)

    def _allocate(self, nbytes: int) -> int:
        try:
            return self._device.allocate(nbytes)
        except OutOfDeviceMemory:
            # Spare pages of other kinds may be holding the room that this one was promised.
            for spare in self._spare.values():
                while spare:
                    self._device.free(spare.pop())
            return self._device.allocate(nbytes)
