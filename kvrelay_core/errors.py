"""The errors whose message is meant for a user, with no traceback."""


class SetupError(Exception):
    """A process can't start or go on: a bad checkpoint, flag or port."""


class InvalidRequestError(Exception):
    """A request is wrong in itself. The message names the field and its limit."""


class ContextLengthError(InvalidRequestError):
    """A prompt leaves too little room for its answer."""


class UnavailableError(Exception):
    """A request can't be served now, but may be on another try."""


class GenerationError(Exception):
    """The model failed on a request."""


class OverloadedError(Exception):
    """A request was turned away before any work, because too many are under way."""

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(f"{message}; retry in {retry_after_s} s")
        self.retry_after_s = retry_after_s


class DeadlineError(Exception):
    """A request's deadline has passed."""
