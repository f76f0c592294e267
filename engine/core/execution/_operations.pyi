from engine.core.execution._error_feedback import ErrorFeedback

class OperationBuilder:
    error_feedback: ErrorFeedback
