from engine.core.execution._operations import OperationBuilder

class Executor:
    @property
    def builder(self) -> OperationBuilder: ...
