"""Where checkpoints come from: a local path, the Hub or a URL. Network libraries are imported only on use."""

from ckptflow.sources.address import Address, parse_address
from ckptflow.sources.identity import Inventory, inventory
from ckptflow.sources.pins import describe_pin, pin, pin_base, refresh_pins

__all__ = [
    "Address",
    "Inventory",
    "describe_pin",
    "inventory",
    "parse_address",
    "pin",
    "pin_base",
    "refresh_pins",
]
