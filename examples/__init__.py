"""Short trainers that checkpoint and resume: with torchrun, Accelerate and Lightning."""
