"""What a Loader needs to run inside Accelerate and Lightning. Importing the Loader imports neither."""
