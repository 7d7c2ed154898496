"""What every layer uses: errors, argument checks, threads and worker processes."""
