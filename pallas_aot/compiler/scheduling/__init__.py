"""The job scheduler, its pool of worker processes, and the client of one worker."""
