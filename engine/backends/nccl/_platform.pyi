import ctypes

from engine.backends.nccl._libraries import Vendor

class Platform:
    vendor: Vendor
    library: ctypes.CDLL
    nccl_version: int
    why_no_nccl: str | None
    def __init__(self, vendor: Vendor) -> None: ...
    def count_gpus(self) -> int: ...

def platform_of(vendor: Vendor) -> Platform: ...
def installed_platforms() -> dict[str, Platform]: ...
