from engine._settings import Settings
from engine.backends._interface import Fabric

class Lane:
    @staticmethod
    def open(fabric: Fabric, ranks: list[int], settings: Settings, on_one_machine: bool) -> Lane | None: ...
    def counters(self) -> dict[str, int]: ...
