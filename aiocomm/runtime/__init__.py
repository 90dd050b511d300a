"""What every part needs from the process: the monitor thread, and safety across fork."""
