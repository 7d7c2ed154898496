"""Checks that run other trainers' own code on our data. Each takes the path of a checkout."""
