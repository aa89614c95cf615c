"""How the server reaches its clients."""
