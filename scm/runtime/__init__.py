"""What any part may need: the hardware, processes, randomness, files, the console, and how settings are declared."""
