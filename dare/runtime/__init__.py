"""Where and how work runs: devices, threads and processes, and workarounds for XLA."""
