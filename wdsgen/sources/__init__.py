"""One kind of input a file. A source lists its work and yields samples; the rest is the converter's."""
