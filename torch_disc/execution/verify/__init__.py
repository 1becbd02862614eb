"""The option `verify`: compiled code checked against ATen."""
