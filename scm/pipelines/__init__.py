"""A diffusers pipeline whose own network is trained: its files, its family, its noise schedule and its prompts."""
