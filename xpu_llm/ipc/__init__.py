"""What the server process and the workers share."""
