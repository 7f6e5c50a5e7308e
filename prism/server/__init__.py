"""The OpenAI API and a chat page, over HTTP. It uses only the public names of `prism`."""

from prism.server.access import Access
from prism.server.listener import Listener

__all__ = ["Access", "Listener"]
