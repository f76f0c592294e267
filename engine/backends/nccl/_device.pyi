from engine.backends._gpu import Gpu
from engine.backends.nccl._libraries import Vendor

class Device(Gpu):
    def shared_memory(self, bytes: int) -> int: ...

def open_device(vendor: Vendor, number: int) -> Device: ...
