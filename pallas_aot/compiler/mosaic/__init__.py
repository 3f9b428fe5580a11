"""The Mosaic IR of payloads: its decoder, its conversion between libtpu versions, and its executor."""
