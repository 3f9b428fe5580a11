"""The report of `pallas-aot inspect`: the client of the payload analysis, the roofline, and the text and JSON forms."""
