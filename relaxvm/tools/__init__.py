"""What reads reports and executables: explain, diff and verify."""
