"""Communication between the runtime, the compiler and their child processes. It uses only the standard library."""
