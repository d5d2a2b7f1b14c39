"""The `kvrelay` command and its flags."""
