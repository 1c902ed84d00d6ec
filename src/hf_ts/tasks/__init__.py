"""Tables in, tables out: the classes that the commands are built on."""
