"""What every part needs from the process: the monitor thread, its variables, and safety across fork."""
