"""A trained model: what is known of it, sampling from it, its storage, and the ways to and from other libraries."""
