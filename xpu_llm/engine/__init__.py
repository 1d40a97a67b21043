"""The engine process, and the client through which the server talks to it."""
