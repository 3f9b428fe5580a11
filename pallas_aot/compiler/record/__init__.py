"""Signature recording for `pallas-aot record`. The entry point is `driver.record_program`."""
