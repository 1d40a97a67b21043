"""Takes in the images of all requests, within the memory that the plan has for them."""
