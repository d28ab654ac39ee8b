"""Values carried with their tangents, so that one forward pass gives a network's output and its derivative."""
