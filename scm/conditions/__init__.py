"""What a sample is conditioned on. Each kind is one file, and nothing outside this folder looks into a bundle."""
