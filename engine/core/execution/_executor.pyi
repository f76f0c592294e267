from engine.core.execution._error_feedback import ErrorFeedback

class Executor:
    @property
    def error_feedback(self) -> ErrorFeedback: ...
