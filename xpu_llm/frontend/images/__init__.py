"""From the images of a chat to the tokens and the tiles that the engine takes."""
