"""Finds the farms behind an address, in its files and DNS names."""

import dataclasses
import time

from farm_client.core.fleet import Farm, Listing
from farm_client.farms import address as addressing
from farm_client.farms.address import Address, Addresses
from farm_client.farms.connection import Connection


class AddressListing(Listing):
    def __init__(self, addresses: Addresses = None, token: str | None = None) -> None:
        super().__init__()
        self._entries = [addressing.anchored(entry) for entry in addressing.entries(addresses)]
        self._token, self._read_at = token, 0.0
        self._known: dict[Address, Farm] = {}  # all that were ever listed
        self.key = tuple(self._entries), token  # the same for listings that were named alike
        self.address = addressing.without_tokens(self._entries)
        self.files = ", ".join(entry[1:] for entry in self._entries if entry.startswith("@"))
        self.fixed = not (self.files or any(addressing.parse(one).needs_look_up for one in self._entries))
        if self.fixed:
            self.read(0)

    def read(self, since: float) -> None:
        """Unless it has been since then."""
        if self._read_at > since:
            return
        began = time.monotonic()
        try:
            addresses = addressing.resolve(self._entries, [farm.daemon.address for farm in self.farms])
        except ValueError as error:
            if not self._read_at:
                raise
            self.warn_once(str(error), f"Keeping the farms that were listed before. {error}")
        else:
            self.farms = farms = list(dict.fromkeys(map(self._farm_at, addresses)))
            self.may_grow = bool(self.files) or any(address.one_of_several for address in addresses)
            # What has been several farms, or is a file, may be several again at any moment.
            self.only = farms[0] if len(self._known) == 1 and not self.files else None
        self._read_at = began

    def _farm_at(self, listed: Address) -> Farm:
        key = dataclasses.replace(listed, max_workers=None)
        address = dataclasses.replace(key, token=self._token or listed.token)
        farm = self._known.get(key) or self._known.setdefault(key, Farm(self, Connection(address)))
        farm.daemon.address = address
        farm.set_limit(listed.max_workers)
        return farm
