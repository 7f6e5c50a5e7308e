"""Every refusal is a `PrismError` whose message names the cause and, if there is one, the fix."""


class PrismError(Exception):
    """The base of every refusal."""


class ModelError(PrismError):
    """A model cannot be found, is damaged, or needs something that prism lacks."""


class RequestError(PrismError, ValueError):
    """A prompt, a conversation or an option is not valid."""


class ContextError(RequestError):
    """A prompt is too long for the context."""


class PrismWarning(UserWarning):
    """Work goes on, in a way that the user should know about."""
