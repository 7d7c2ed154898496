"""Running long work as jobs: in worker processes or on Ray, with progress, and resumable by receipts."""
