"""The data types and stored records that the compiler and the runtime share. It uses only the standard library."""

VERSION = "0.2.0"
