"""The detectors, each in a file or a folder of its own."""
