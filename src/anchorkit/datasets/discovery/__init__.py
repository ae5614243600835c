"""From the path that a user gives to the label files that it stands for."""
