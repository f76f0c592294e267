from engine.backends._interface import Backend

class Gpu:
    name: str

class GpuBackend(Backend):
    def news(self) -> str: ...
