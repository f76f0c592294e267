"""The exception of Horovod's that the engine has no use for, and that programs catch all the same."""


class HorovodVersionMismatchError(ImportError):
    """Never raised: the engine is not compiled against any version of a framework."""

    __module__ = "horovod.common.exceptions"

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} is {version} now, but was {installed_version} at installation", name=name)
        self.version = version
        self.installed_version = installed_version
