"""How a network turns noise into data."""
