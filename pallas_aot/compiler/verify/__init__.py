"""The checks of `pallas-aot verify`, which validate TPU payloads without a TPU."""
