"""The `prism` command. It uses only the public names of `prism`.

Every command's module is imported at each start, so none may import anything slow at its top, nor
touch a name of `prism` there that needs NumPy. That is why some annotations are quoted.
"""

from prism.cli.app import main

__all__ = ["main"]
