"""Typed records and the folder that holds them: all that the driver and the workers share."""
