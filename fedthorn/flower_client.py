"""The ClientApp, at a place that Flower finds while the package is still being imported.

Flower looks for it in one thread as another imports the ServerApp. In the bundle of `flwr run .`,
`fedthorn.client_app` exists only once `fedthorn/__init__.py` has run.
"""

from fedthorn.client_app.app import app

__all__ = ["app"]
