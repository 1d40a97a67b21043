"""Weight formats: from floats to stored bytes and back."""
