"""`index`: making other tools' tars a set, without changing them."""
