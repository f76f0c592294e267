"""The error for an argument of the wrong kind, where Horovod's programs catch ValueError."""


class WrongKindError(TypeError, ValueError):
    pass
