"""Finds the columns of each row's k largest scores, exactly."""
