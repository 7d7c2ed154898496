"""What other libraries' trainers need to read a set. A file may import its library."""
